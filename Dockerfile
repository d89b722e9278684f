# `docker build .` makes the service. `--build-arg EXTRAS=cluster` adds PostgreSQL, S3 and Dask.

FROM python:3.11-slim-bookworm AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /source
# The dependencies come ahead of the code, so that a change to the code reuses their layers.
COPY pyproject.toml constraints.txt deploy/install-dependencies ./
RUN python -m venv --without-pip /opt/fedscaffold && python install-dependencies /opt/fedscaffold
ARG EXTRAS=""
RUN python install-dependencies /opt/fedscaffold "$EXTRAS"
COPY README.md LICENSE ./
COPY client_sdk client_sdk
COPY service service
RUN pip wheel --no-deps . \
    && pip --python /opt/fedscaffold install --no-deps fedscaffold-*.whl

FROM python:3.11-slim-bookworm AS runtime
# A new volume takes the owner and mode of the directory that it is mounted on.
RUN useradd --uid 10001 --user-group --no-log-init --home-dir /tmp fedscaffold \
    && install -d -o fedscaffold -g fedscaffold -m 700 /state /credentials
COPY --from=build /opt/fedscaffold /opt/fedscaffold
ENV PATH=/opt/fedscaffold/bin:$PATH PYTHONUNBUFFERED=1

# The programs of the demo and flower profiles.
FROM runtime AS digits
COPY examples/digits /digits
RUN chmod -R a+rX /digits \
    && install -d -o fedscaffold -g fedscaffold -m 700 /sites/site-1 /sites/site-2 /sites/site-3
WORKDIR /digits
USER 10001:10001
ENTRYPOINT ["python"]

FROM runtime AS service
ENV FEDSCAFFOLD_LISTEN=0.0.0.0:50051 FEDSCAFFOLD_STATE_DIR=/state FEDSCAFFOLD_CREDENTIALS=/credentials
USER 10001:10001
VOLUME /state
EXPOSE 50051
HEALTHCHECK --interval=10s --timeout=30s --start-period=60s CMD ["fedscaffold", "health"]
ENTRYPOINT ["fedscaffold"]
CMD ["serve"]
