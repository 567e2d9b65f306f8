# From the repository's root: docker build -f plugins/server/deploy/Dockerfile -t oarlock .
# This image has not been built by the project's tests.
FROM python:3.11-slim AS build
COPY pyproject.toml README.md /source/
COPY core/src /source/core/src
COPY plugins /source/plugins
RUN python -m venv /opt/oarlock && /opt/oarlock/bin/pip install --no-cache-dir /source

FROM python:3.11-slim
COPY --from=build /opt/oarlock /opt/oarlock
RUN useradd --uid 10001 --home-dir /var/lib/oarlock --create-home oarlock
USER 10001
# Below the volume's root, which Kubernetes gives to another owner.
ENV PATH=/opt/oarlock/bin:$PATH OARLOCK_HOME=/var/lib/oarlock/home
VOLUME /var/lib/oarlock
EXPOSE 8470
ENTRYPOINT ["oarlock"]
CMD ["serve", "--host", "0.0.0.0"]
