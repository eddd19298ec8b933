# One image for the gateway and both kinds of worker: torch brings its own CUDA libraries.
# Build from the repository's root: docker build -f docker/Dockerfile -t isopter .
FROM python:3.11-slim-bookworm AS build
RUN pip install --no-cache-dir uv==0.14.0
ENV UV_PROJECT_ENVIRONMENT=/opt/isopter UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /src
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-dev --no-install-project
COPY . .
RUN uv sync --locked --no-dev --no-editable

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp isopter \
    && install --directory --owner isopter --group isopter --mode 700 /data
COPY --from=build /opt/isopter /opt/isopter
ENV PATH=/opt/isopter/bin:$PATH ISOPTER_DATA_DIR=/data ISOPTER_HOST=0.0.0.0
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 2575 8080
ENTRYPOINT ["isopter"]
CMD ["serve"]
