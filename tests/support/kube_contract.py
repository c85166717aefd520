"""What migd relies on from the API server and from kubelet.

One test holds the stand-in to it, and guests/test_kubernetes.py the real programs. Each gives
a `site`: the node gpu-1 with one A100 and the operator's plugin, which offers a 3g.20gb slice among others.
"""

from migd.consumers.kubernetes import offers, podresources
from migd.consumers.kubernetes.objects import PAUSED, claim_drivers, parse_node, parse_pod
from tests.support.kube_standin import DRA_DRIVER, NODE, SWITCH

MERGE, STRATEGIC = "application/merge-patch+json", "application/strategic-merge-patch+json"
THE_NODE, ITS_PODS = f"/api/v1/nodes/{NODE}", f"pods?fieldSelector=spec.nodeName={NODE}"


def node_of(site):
    code, data = site.request("GET", THE_NODE)
    assert code == 200
    return parse_node(data)


def patch(site, body, part="", kind=MERGE):
    code, data = site.request("PATCH", f"{THE_NODE}{part}?fieldManager=migd", {"metadata": {}} | body, kind)
    assert code == 200, data
    return parse_node(data)


def pods_of(site, query=f"/api/v1/{ITS_PODS}&resourceVersion=0"):
    return {pod.name: pod for pod in map(parse_pod, site.request("GET", query)[1]["items"])}


def plugin_of(site):
    return next((pod for pod in pods_of(site).values() if pod.is_plugin), None)


def ask_kubelet(site, method):
    return podresources.call(
        site.path("/var/lib/kubelet/pod-resources/kubelet.sock"), f"/v1.PodResourcesLister/{method}", 30
    )


def listing(site):
    return podresources.parse_list(ask_kubelet(site, "List"))


def offered(site):
    return podresources.parse_allocatable(ask_kubelet(site, "GetAllocatableResources"))


class Contract:
    def test_the_credentials_name_the_node_and_reach_no_other(self, site):
        question = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        code, answer = site.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", question)
        assert code == 201
        assert answer["status"]["userInfo"]["username"] == f"system:node:{NODE}"
        assert site.request("GET", "/api/v1/nodes/another")[0] == 403

    def test_an_unknown_token_is_unauthorized(self, site):
        assert site.request("GET", THE_NODE, token="unknown")[0] == 401

    def test_a_patch_merges_and_is_refused_for_an_old_version(self, site):
        old = node_of(site)
        new = patch(site, {"metadata": {"labels": {"nvidia.com/note": "yes"}}})
        assert new.labels == {**old.labels, "nvidia.com/note": "yes"}
        stale = {"metadata": {"resourceVersion": old.version, "labels": {"nvidia.com/note": "no"}}}
        assert site.request("PATCH", THE_NODE, stale, MERGE)[0] == 409
        assert patch(site, {"metadata": {"labels": {"nvidia.com/note": None}}}).labels == old.labels

    def test_the_node_tells_who_has_cordoned_it_but_not_who_has_done_so_again(self, site):
        assert patch(site, {"spec": {"unschedulable": True}}).cordoned_by == {"migd"}
        site.cordon(True)
        assert node_of(site).cordoned_by == {"migd"}
        site.cordon(False)
        site.cordon(True)
        (manager,) = node_of(site).cordoned_by
        assert manager != "migd"
        assert not patch(site, {"spec": {"unschedulable": None}}).cordoned

    def test_a_condition_and_a_label_change_in_one_patch_and_an_event_is_taken(self, site):
        condition = {"type": "MIGLayoutReady", "status": "False", "message": "why"}
        body = {"metadata": {"labels": {"nvidia.com/state": "pending"}}, "status": {"conditions": [condition]}}
        node = patch(site, body, "/status", STRATEGIC)
        assert node.labels["nvidia.com/state"] == "pending"
        assert node.conditions["MIGLayoutReady"]["message"] == "why"
        event = {"metadata": {"generateName": "test-"}, "involvedObject": {"kind": "Node", "name": NODE}}
        assert site.request("POST", "/api/v1/namespaces/default/events", event)[0] == 201

    def test_a_watch_brings_what_has_changed_since_the_list(self, site):
        query = f"/api/v1/nodes?fieldSelector=metadata.name={NODE}"
        listed = site.request("GET", query)[1]
        assert [parse_node(item).name for item in listed["items"]] == [NODE]
        patch(site, {"metadata": {"labels": {"nvidia.com/watched": "yes"}}})
        _, event = site.request("GET", f"{query}&watch=1&resourceVersion={listed['metadata']['resourceVersion']}")
        assert event["type"] == "MODIFIED"
        assert parse_node(event["object"]).name == NODE

    def test_a_pod_is_listed_with_its_device_until_that_very_pod_is_deleted(self, site):
        site.run_job("job")
        pod = site.until(lambda: pods_of(site).get("job"))
        by_name = f"/api/v1/namespaces/{pod.namespace}/{ITS_PODS},metadata.name=job"
        assert list(pods_of(site, by_name)) == ["job"]
        assert pod.admitted
        (grant,) = listing(site).grants
        assert (grant.pod, grant.container) == (str(pod), "main")
        assert grant.ids < offers.listed(offered(site))

        path = f"/api/v1/namespaces/{pod.namespace}/pods/job"
        assert site.request("DELETE", path, {"preconditions": {"uid": "another"}})[0] == 409
        assert site.request("DELETE", path, {"preconditions": {"uid": pod.uid}})[0] == 200
        assert all(left.terminating for left in pods_of(site, by_name).values())
        site.remove("job")
        assert not pods_of(site, by_name)
        site.until(lambda: not listing(site).grants)

    def test_an_init_containers_device_is_only_in_the_checkpoint(self, site):
        site.run_job("early", in_init=True)
        pod = site.until(lambda: pods_of(site).get("early"))
        assert not listing(site).grants
        assert listing(site).containers[str(pod)] == {"main"}
        saved = site.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").read_bytes()
        (grant,) = [grant for grant in podresources.parse_checkpoint(saved) if grant.pod == pod.uid]
        assert grant.container == "first"
        assert grant.ids < offers.listed(offered(site))
        assert site.path(f"/var/lib/kubelet/pods/{pod.uid}").is_dir()
        assert site.path(f"/var/log/pods/{pod.namespace}_early_{pod.uid}").is_dir()
        site.remove("early")

    def test_a_pause_ends_the_plugin_and_its_offers_and_a_new_pod_that_crashes_tells_why(self, site):
        old, before = plugin_of(site), offered(site)
        assert old.mig_strategy == "mixed"
        patch(site, {"metadata": {"labels": {SWITCH: PAUSED}}})
        site.until(lambda: not plugin_of(site) and not offered(site))
        site.until(lambda: {node_of(site).allocatable[name] for name in before} == {"0"})

        site.crash_plugin(True)
        patch(site, {"metadata": {"labels": {SWITCH: "true"}}})
        new = site.until(lambda: (pod := plugin_of(site)) and pod.problem and pod.problem.container and pod)
        assert new.uid != old.uid
        assert new.problem.text == "has a container, main, that exited with status 1"
        logs = site.path(f"/var/log/pods/{new.namespace}_{new.name}_{new.uid}/main")
        assert any(" stderr F E0101 " in path.read_text() for path in logs.glob("*.log"))

        site.crash_plugin(False)
        site.until(lambda: offered(site) == before and not offers.count_gap(before, node_of(site).allocatable))
        site.until(lambda: plugin_of(site).problem is None)

    def test_a_claim_is_in_the_api_and_the_checkpoint_but_not_listed_for_an_init_container(self, site):
        site.add_dra_driver()
        for name, in_init in (("user", False), ("validator", True)):
            site.run_claimant(name, in_init)
            pod = site.until(lambda name=name: pods_of(site).get(name))
            assert ((str(pod), DRA_DRIVER) in listing(site).claims) == (not in_init)
            saved = site.path("/var/lib/kubelet/dra_manager_state")
            assert podresources.parse_dra_checkpoint(saved.read_bytes()) == [(pod.uid, DRA_DRIVER)]

            (claim,) = pod.claims
            path = f"/apis/resource.k8s.io/v1/namespaces/{pod.namespace}/resourceclaims/"
            assert claim_drivers(site.request("GET", path + claim)[1]) == {DRA_DRIVER}
            assert site.request("GET", path + "another")[0] == 403
            assert site.request("GET", path.replace("/v1/", "/v1beta1/") + claim)[0] == 404
            site.remove(name)
            assert podresources.parse_dra_checkpoint(saved.read_bytes()) == []
