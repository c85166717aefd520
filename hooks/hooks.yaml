# Turns on the hooks in this folder. Copy what you need to /etc/migd/hooks.yaml, and let nobody but root write to that.
version: v1
hooks:
  pre-apply-mode:
  - command: /usr/share/migd/hooks/wall
  pre-apply-config:
  - command: /usr/share/migd/hooks/wall
    envs: {WARNING_SECONDS: "0"}
  apply-exit:
  - command: /usr/share/migd/hooks/webhook
    envs: {WEBHOOK_URL: "https://chat.example.org/hooks/your-token"}
