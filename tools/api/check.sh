#!/usr/bin/env bash
# Fails if a Go program that was written against the last release would no longer compile, unless CHANGELOG.md names what it used.
# The .api file holds that release's declarations, since a shallow clone lacks the commit. In a checkout of the release:
#   GOFLAGS=-trimpath apidiff -m -w COMMIT.api executorch_go
set -euo pipefail
cd "$(dirname "$0")/../.."

if ! report=$(go tool apidiff -m -incompatible tools/api/*.api executorch_go 2>&1); then
  echo "$report" >&2
  exit 1
fi
# apidiff exits with 0 whatever it finds, in lines such as "- ./plan.Lower: removed". pyext is the border to Python, and no Go API.
announced=$(grep -o '`[a-z]*\.[A-Z][A-Za-z.]*`' CHANGELOG.md | sed 's|`\(.*\)`|- ./\1:|')
if grep -v -e '^Ignoring internal package ' -e '^go: downloading ' -e '^- \./pyext\.' <<<"$report" | grep -v -F -e "${announced:-no name}"; then
  echo "These changes break programs, and CHANGELOG.md does not name them." >&2
  exit 1
fi
