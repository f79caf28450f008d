# The sidecar: see docs/sidecar.md. BASE is any image whose python3 is 3.11 or later and has venv.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
COPY pyproject.toml README.md /src/
COPY tunnelkit /src/tunnelkit
COPY cli /src/cli
RUN python3 -m venv /opt/tunnelkit \
 && /opt/tunnelkit/bin/python -m pip install --no-cache-dir --no-compile /src \
 && /opt/tunnelkit/bin/python -m pip uninstall --yes pip setuptools \
 && /opt/tunnelkit/bin/python -m compileall -q --invalidation-mode unchecked-hash /opt/tunnelkit/lib \
 && chmod -R a+rX /opt/tunnelkit

FROM ${BASE}
# The official images come without the standard library's bytecode, and a read-only root could never cache it.
RUN python3 -m compileall -q -x '/(tests?|site-packages|lib2to3|idlelib|tkinter|turtledemo)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/tunnelkit /opt/tunnelkit
# Health is open to probes from outside the container. Forwards stay on loopback until TUNNELKIT_BIND is set.
# /dev/shm can be written even where the root cannot.
ENV PATH=/opt/tunnelkit/bin:$PATH \
    TMPDIR=/dev/shm \
    TUNNELKIT_HEALTH=0.0.0.0:9090
USER 65532:65532
EXPOSE 9090
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s --retries=3 CMD ["tunnelkit", "wait", "--timeout", "0"]
ENTRYPOINT ["tunnelkit"]
CMD ["up"]
