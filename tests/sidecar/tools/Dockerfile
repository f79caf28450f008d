# The jump host and the test client of docker-compose.test.yml.
ARG BASE=debian:bookworm-slim
FROM ${BASE}
RUN apt-get update \
 && apt-get install -y --no-install-recommends curl openssh-server \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
