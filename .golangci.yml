version: "2"
linters:
  default: standard
  enable: [depguard, errorlint, gocritic, misspell, nilerr, revive, unconvert, unparam]
  settings:
    # The floors of docs/internals/architecture.md, from the lowest. Each lists its files, and then all that stands above it.
    depguard:
      rules:
        system:
          files: ["!$test", "**/internal/system/**", "${base-path}/fault/*.go", "${base-path}/tensor/*.go", "${base-path}/loader/*.go"]
          deny:
            - pkg: executorch_go/internal/format
            - pkg: executorch_go/datamap
            - pkg: executorch_go/program
            - pkg: executorch_go/internal/kernels
            - pkg: executorch_go/matmul
            - pkg: executorch_go/internal/planner
            - pkg: executorch_go/plan
            - pkg: executorch_go/internal/model
            - pkg: executorch_go/internal/diff
        format:
          files: ["!$test", "**/internal/format/**", "${base-path}/datamap/*.go", "${base-path}/program/*.go"]
          deny:
            - pkg: executorch_go/internal/kernels
            - pkg: executorch_go/matmul
            - pkg: executorch_go/internal/planner
            - pkg: executorch_go/plan
            - pkg: executorch_go/internal/model
            - pkg: executorch_go/internal/diff
        kernels:
          files: ["!$test", "**/internal/kernels/**", "${base-path}/matmul/*.go"]
          deny:
            - pkg: executorch_go/internal/planner
            - pkg: executorch_go/plan
            - pkg: executorch_go/internal/model
            - pkg: executorch_go/internal/diff
        planner:
          files: ["!$test", "**/internal/planner/**", "${base-path}/plan/*.go"]
          deny:
            - pkg: executorch_go/internal/model
            - pkg: executorch_go/internal/diff
        model:
          files: ["!$test", "**/internal/model/**"]
          deny:
            - pkg: executorch_go/internal/diff
formatters:
  enable: [gofmt]
