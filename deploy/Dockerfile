# Images for a hospital and for the coordinator. docs/hospital.md says how far they have been tried.
#
# Run these as root. The programs run as user 10001. A kit holds its site's key, so only that user may read it.
#
# The coordinator. The kit goes into a private folder of the host, and never into the volume or a container's log.
#   docker build -f deploy/Dockerfile --target server -t cxrfed-server .
#   docker run --rm -v cxrfed-server:/data cxrfed-server init fed --host fed.example.org --port 9092
#   install -d -m 700 -o 10001 /srv/kits
#   docker run --rm -v cxrfed-server:/data -v /srv/kits:/kits cxrfed-server invite fed north --out /kits/north.kit
#   docker run --rm -v cxrfed-server:/data -p 9092:9092 cxrfed-server run fed out=runs/first
# Send /srv/kits/north.kit to the hospital privately, and then delete it.
#
# A hospital, whose films user 10001 must be able to read. Leave out --gpus where there is none.
#   docker build -f deploy/Dockerfile --target client -t cxrfed-client .
#   install -D -m 600 -o 10001 north.kit /etc/cxrfed/site.kit && rm north.kit
#   docker run --gpus all -v /srv/chest-films:/site:ro -v /etc/cxrfed/site.kit:/site.kit:ro -v cxrfed:/data cxrfed-client
#
# Keep the /data volume: it holds a hospital's privacy ledger and audit log, and the coordinator's keys.

FROM python:3.11-slim AS wheels
COPY . /source
# Without --use-pep517, an older pip needs the `wheel` package to build a dependency that comes as source.
RUN pip wheel --use-pep517 --no-cache-dir --wheel-dir /wheels /source

FROM python:3.11-slim AS base
RUN --mount=from=wheels,source=/wheels,target=/wheels \
    pip install --no-cache-dir --no-index --find-links /wheels cxrfed
RUN useradd --uid 10001 --home-dir /data --create-home cxrfed && chmod 700 /data
USER 10001
WORKDIR /data
VOLUME /data

FROM base AS server
ENTRYPOINT ["flwr-server"]
CMD ["--help"]

FROM base AS client
ENV CXRFED_STATE=/data/state
HEALTHCHECK --interval=1m --start-period=2m CMD ["flwr-client", "status"]
ENTRYPOINT ["flwr-client"]
CMD ["run", "/site", "--kit", "/site.kit"]
