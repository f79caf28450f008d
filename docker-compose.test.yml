# The sidecar, end to end. This exits with the test's status:
#
#   docker compose -f docker-compose.test.yml up --build --exit-code-from test
#
#   test -> tunnelkit -> jump     on `outside`
#                        jump -> consul     on `inside`
name: tunnelkit-test

services:
  consul:
    image: hashicorp/consul:1.20
    command: [consul, agent, -dev, -client=0.0.0.0, -log-level=warn]
    networks: [inside]
    healthcheck:
      test: [CMD, consul, operator, raft, list-peers]
      interval: 1s
      retries: 60

  jump:
    build: tests/sidecar/tools
    init: true
    command:
      - sh
      - -euc
      - |
        # New keys at every start. The host's private key stays off the shared volume.
        mkdir -p -m 755 /run/sshd /run/jump
        rm -f /run/keys/* /run/jump/*
        ssh-keygen -q -t ed25519 -N '' -C jump -f /run/jump/host_key
        ssh-keygen -q -t ed25519 -N '' -C sidecar -f /run/keys/key
        chown 65532 /run/keys/key
        echo "jump $$(cat /run/jump/host_key.pub)" >/run/keys/known_hosts
        echo "restrict,port-forwarding $$(cat /run/keys/key.pub)" >/run/jump/authorized_keys
        exec /usr/sbin/sshd -D -e -f /dev/null -h /run/jump/host_key \
          -o AuthorizedKeysFile=/run/jump/authorized_keys -o AllowUsers=nobody \
          -o PasswordAuthentication=no -o KbdInteractiveAuthentication=no -o PermitOpen=consul:8500
    volumes: [keys:/run/keys]
    networks: [outside, inside]
    healthcheck:
      test: [CMD-SHELL, ssh-keyscan -t ed25519 127.0.0.1 | grep -q AAAA]
      interval: 2s
      retries: 30

  tunnelkit:
    build: .
    read_only: true
    cap_drop: [ALL]
    environment:
      TUNNELKIT_GATEWAY: nobody@jump
      TUNNELKIT_TARGETS: consul:8500
      TUNNELKIT_KEY_FILE: /run/keys/key
      TUNNELKIT_KNOWN_HOSTS: /run/keys/known_hosts
      TUNNELKIT_CONNECT_RETRIES: "30"
      TUNNELKIT_CHECK: "true"
      TUNNELKIT_BIND: 0.0.0.0
      TUNNELKIT_ALLOW: 10.0.0.0/8,172.16.0.0/12,192.168.0.0/16
    volumes: [keys:/run/keys:ro]
    networks: [outside]
    healthcheck:
      interval: 2s  # the image's own check, more often
    depends_on:
      jump: {condition: service_healthy}

  test:
    build: tests/sidecar/tools
    init: true
    command:
      - sh
      - -euc
      - |
        curl -fsS --retry 60 --retry-delay 1 --retry-all-errors http://tunnelkit:9090/readyz
        if curl -s --max-time 3 http://consul:8500/v1/status/leader; then
          echo "Consul can be reached without the tunnel." >&2
          exit 1
        fi
        for value in first second; do
          test "$$(curl -fsS -X PUT --data "$$value" http://tunnelkit:8500/v1/kv/sidecar)" = true
          test "$$(curl -fsS 'http://tunnelkit:8500/v1/kv/sidecar?raw')" = "$$value"
          echo "Wrote and read back: $$value"
        done
    networks: [outside]
    dns_search: .  # so that `consul` is never one of your own network's
    depends_on:
      consul: {condition: service_healthy}
      tunnelkit: {condition: service_healthy}

networks:
  outside:
  inside:
    internal: true

volumes:
  keys:
