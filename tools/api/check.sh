#!/usr/bin/env bash
# Fails if a Go program that was written against a release would no longer compile.
# Each .api file holds one release's declarations, since a shallow clone lacks the commit. In a checkout of the release:
#   GOFLAGS=-trimpath apidiff -m -w COMMIT.api executorch_go
set -euo pipefail
cd "$(dirname "$0")/../.."

for release in tools/api/*.api; do
  if ! report=$(go tool apidiff -m -incompatible "$release" executorch_go 2>&1); then
    echo "$report" >&2
    exit 1
  fi
  # apidiff exits with 0 whatever it finds. pyext is the border to Python, and no Go API.
  if grep -v -e '^Ignoring internal package ' -e '^go: downloading ' -e '^- \./pyext\.' <<<"$report"; then
    echo "These changes break programs that use $(basename "$release" .api)." >&2
    exit 1
  fi
done
