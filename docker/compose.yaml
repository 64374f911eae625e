# Two nodes with no shared folder: docker compose -f docker/compose.yaml up --build
x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
  command: [launch/torchrun.sh, -m, gatherlib, check, --ranks, "2"]

x-cluster: &cluster
  NODES: "2"
  RANKS: "1"
  MASTER_ADDR: node0

services:
  node0:
    <<: *node
    hostname: node0
    environment:
      <<: *cluster
      NODE_RANK: "0"
  node1:
    <<: *node
    hostname: node1
    environment:
      <<: *cluster
      NODE_RANK: "1"
