# A hospital's `fedscaffold site run`; see docs/standing.md.
#
#   SITE_FILES=/etc/fedscaffold SITE_DATA=/srv/study docker compose -f deploy/site-compose.yml up -d
#
# SITE_FILES holds invitation.json, policy.toml and the programs. User 10001 must be able to read
# both folders. SITE_EXTRAS names the extras to install.
name: fedscaffold-site

services:
  site:
    image: fedscaffold-site
    build: { context: .., args: { EXTRAS: "${SITE_EXTRAS-sklearn}" } }
    command: [site, run, invitation.json, --policy, policy.toml, --state-dir, /state]
    working_dir: /site
    volumes:
      - ${SITE_FILES:?name the folder with invitation.json and policy.toml}:/site:ro
      - ${SITE_DATA:?name the folder with the data}:/data:ro
      - state:/state
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, fedscaffold, health, invitation.json]
      interval: 60s
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: json-file
      options: { max-size: 20m, max-file: "5" }

volumes:
  state:
