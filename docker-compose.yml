# docker compose up                       the service, with TLS and credentials made on first start
# docker compose --profile dashboard up   and a web page of the jobs, at https://127.0.0.1:8050
# docker compose --profile demo up        and a coordinator and three sites that train on digits
# docker compose --profile flower up      and a Flower server and three clients that do the same
#
# Settings go in .env; see docs/deployment.md. docs/scaling.md covers the `cluster` profile.
name: fedscaffold

x-confined: &confined
  pull_policy: never # each image is built here, by the one service that has a `build` for it
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: { max-size: 20m, max-file: "5" }

x-digits-environment: &digits-environment
  FEDSCAFFOLD_ADDRESS: service:50051
  FEDSCAFFOLD_CREDENTIALS: /credentials
  DIGITS_JOB: ${DIGITS_JOB:-digits}
  DIGITS_ROUNDS: ${DIGITS_ROUNDS:-300}
  OMP_NUM_THREADS: "1"
  FLWR_TELEMETRY_ENABLED: "0"
  FLWR_DISABLE_UPDATE_CHECK: "1"

x-demo: &demo
  <<: *confined
  profiles: [demo]
  image: fedscaffold-demo
  init: true
  environment: *digits-environment

x-site: &site
  <<: *demo
  command: [train_site.py, /invitation/site.json, /state]
  restart: on-failure:5
  depends_on:
    invitations: { condition: service_completed_successfully }

x-flower: &flower
  <<: *confined
  profiles: [flower]
  image: fedscaffold-flower
  init: true
  environment: *digits-environment

x-flower-client: &flower-client
  <<: *flower
  networks: [flower]
  restart: on-failure:5
  depends_on:
    flower-server: { condition: service_healthy }

x-cluster-environment: &cluster-environment
  FEDSCAFFOLD_DATABASE: postgresql://fedscaffold@postgres/fedscaffold
  FEDSCAFFOLD_BLOBS: s3://fedscaffold
  FEDSCAFFOLD_DASK: dask-scheduler:8786
  PGPASSWORD: ${CLUSTER_PASSWORD:-}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: fedscaffold
  AWS_SECRET_ACCESS_KEY: ${CLUSTER_PASSWORD:-}
  AWS_EC2_METADATA_DISABLED: "true"
  TMPDIR: /state # parts of uploads wait here, and /tmp is memory

x-cluster: &cluster
  <<: *confined
  profiles: [cluster]
  image: fedscaffold-cluster
  networks: [cluster]
  environment: *cluster-environment
  restart: unless-stopped

x-replica: &replica
  <<: *cluster
  env_file: [{ path: .env, required: false }]
  networks: [default, cluster]
  volumes: ["credentials:/credentials:ro"]
  stop_grace_period: 30s
  depends_on:
    init: { condition: service_completed_successfully }
    bucket: { condition: service_completed_successfully }
    dask-worker: { condition: service_started }

services:
  # It keeps what is there, adds new hosts and renews a certificate that is near its end.
  init:
    <<: *confined
    image: fedscaffold
    build: .
    command: [init, --host, "service,${FEDSCAFFOLD_HOST:-}"]
    network_mode: none
    volumes: ["credentials:/credentials", "state:/state"]

  service:
    <<: *confined
    image: fedscaffold
    env_file: [{ path: .env, required: false }]
    ports: ["${FEDSCAFFOLD_PUBLISH:-127.0.0.1:50051}:50051"]
    volumes: ["credentials:/credentials:ro", "state:/state"]
    restart: unless-stopped
    stop_grace_period: 30s
    depends_on:
      init: { condition: service_completed_successfully }

  # The dashboard faces browsers, so it gets neither the admin token nor the service's key.
  # This copies what a viewer needs, and makes it a certificate of its own.
  dashboard-init:
    <<: *confined
    profiles: [dashboard]
    image: fedscaffold-dashboard
    build: { context: ., args: { EXTRAS: dashboard } }
    entrypoint: [sh, -ec]
    command:
      - |
        cd /service
        cp ca.crt viewer.token admin.crt admin.key /credentials
        fedscaffold init --credentials /credentials/web
    environment: { FEDSCAFFOLD_HOST: "${FEDSCAFFOLD_HOST:-}" }
    network_mode: none
    healthcheck: { disable: true }
    volumes: ["credentials:/service:ro", "dashboard:/credentials"]
    depends_on:
      init: { condition: service_completed_successfully }

  # It refuses to start until .env has a FEDSCAFFOLD_DASHBOARD_PASSWORD.
  dashboard:
    <<: *confined
    profiles: [dashboard]
    image: fedscaffold-dashboard
    command: [dashboard]
    environment:
      FEDSCAFFOLD_ADDRESS: service:50051
      FEDSCAFFOLD_DASHBOARD_LISTEN: 0.0.0.0:8050
      FEDSCAFFOLD_DASHBOARD_HOST: ${FEDSCAFFOLD_HOST:-}
      FEDSCAFFOLD_DASHBOARD_PASSWORD: ${FEDSCAFFOLD_DASHBOARD_PASSWORD:-}
      FEDSCAFFOLD_DASHBOARD_TLS_CERT: /credentials/web/server.crt
      FEDSCAFFOLD_DASHBOARD_TLS_KEY: /credentials/web/server.key
    ports: ["${FEDSCAFFOLD_DASHBOARD_PUBLISH:-127.0.0.1:8050}:8050"]
    volumes: ["dashboard:/credentials:ro"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8050))"]
      interval: 10s
      start_period: 120s
    restart: unless-stopped
    depends_on:
      dashboard-init: { condition: service_completed_successfully }
      service: { condition: service_started }

  # Creates the job, and leaves each site's invitation in a volume that no other site has.
  invitations:
    <<: *demo
    build: { context: ., target: digits, args: { EXTRAS: demo } }
    command: [create_job.py, /sites]
    volumes:
      - credentials:/credentials:ro
      - site-1:/sites/site-1
      - site-2:/sites/site-2
      - site-3:/sites/site-3
    depends_on: [service]

  coordinator:
    <<: *demo
    command: [follow_job.py]
    volumes: ["credentials:/credentials:ro"]
    depends_on:
      invitations: { condition: service_completed_successfully }

  site-1: { <<: *site, volumes: ["site-1:/invitation:ro", "site-1-state:/state"] }
  site-2: { <<: *site, volumes: ["site-2:/invitation:ro", "site-2-state:/state"] }
  site-3: { <<: *site, volumes: ["site-3:/invitation:ro", "site-3-state:/state"] }

  # The bridge holds the admin token. Its clients hold nothing, and reach only the bridge.
  flower-server:
    <<: *flower
    build: { context: ., target: digits, args: { EXTRAS: "demo,flower" } }
    command: [flower_server.py, "0.0.0.0:8080"]
    networks: [default, flower]
    volumes: ["credentials:/credentials:ro"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8080))"]
      interval: 2s
      start_period: 120s
    depends_on: [service]

  flower-1: { <<: *flower-client, command: [flower_client.py, "flower-server:8080", site-1] }
  flower-2: { <<: *flower-client, command: [flower_client.py, "flower-server:8080", site-2] }
  flower-3: { <<: *flower-client, command: [flower_client.py, "flower-server:8080", site-3] }

  # It refuses to start until .env has a CLUSTER_PASSWORD, and the rest of the profile waits for it.
  postgres:
    profiles: [cluster]
    image: postgres:17
    networks: [cluster]
    environment:
      POSTGRES_USER: fedscaffold
      POSTGRES_PASSWORD: ${CLUSTER_PASSWORD:-}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, fedscaffold]
      interval: 2s
      start_period: 60s
    restart: unless-stopped

  s3:
    profiles: [cluster]
    image: chrislusf/seaweedfs:4.18
    command: [server, -s3, -master.telemetry=false]
    networks: [cluster]
    environment:
      AWS_ACCESS_KEY_ID: fedscaffold
      AWS_SECRET_ACCESS_KEY: ${CLUSTER_PASSWORD:-}
    volumes: ["s3:/data"]
    restart: unless-stopped
    depends_on:
      postgres: { condition: service_healthy }

  bucket:
    <<: *cluster
    build: { context: ., args: { EXTRAS: cluster } }
    entrypoint: [python, -c]
    command:
      - |
        import boto3, botocore.config
        s3 = boto3.client("s3", config=botocore.config.Config(retries={"max_attempts": 8}))
        if not s3.list_buckets().get("Buckets"):
            s3.create_bucket(Bucket="fedscaffold")
    healthcheck: { disable: true }
    restart: "no"
    depends_on: [s3]

  dask-scheduler:
    <<: *cluster
    entrypoint: [dask, scheduler, --no-dashboard]
    command: []
    healthcheck: { disable: true }
    depends_on:
      bucket: { condition: service_completed_successfully }

  dask-worker:
    <<: *cluster
    entrypoint: [dask, worker, "dask-scheduler:8786", --no-dashboard]
    command: []
    healthcheck: { disable: true }
    depends_on: [dask-scheduler]

  replica-1: { <<: *replica, ports: ["${CLUSTER_PUBLISH_HOST:-127.0.0.1}:50061:50051"] }
  replica-2: { <<: *replica, ports: ["${CLUSTER_PUBLISH_HOST:-127.0.0.1}:50062:50051"] }
  replica-3: { <<: *replica, ports: ["${CLUSTER_PUBLISH_HOST:-127.0.0.1}:50063:50051"] }

networks:
  cluster: { internal: true }
  flower: { internal: true }

volumes:
  credentials:
  state:
  dashboard:
  site-1:
  site-1-state:
  site-2:
  site-2-state:
  site-3:
  site-3-state:
  postgres:
  s3:
