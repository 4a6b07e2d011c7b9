# Untested: this image has not been built. From the top of the checkout:
#   docker build -f deploy/Dockerfile -t stormless .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/stormless-cli --root /installed

FROM debian:bookworm-slim
# stormless trusts the system's roots.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 -g 65532 /var/lib/stormless
COPY --from=build /installed/bin/stormless /usr/local/bin/
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/stormless/
USER 65532:65532
WORKDIR /var/lib/stormless
ENTRYPOINT ["stormless"]
CMD ["--help"]
