# Copy into .gitlab-ci.yml. Set the CI/CD variable TRTCMP_IMAGE to where you pushed the image.
# In the runner's config.toml, under [runners.docker]:
#   gpus = "all"
#   volumes = ["trtcmp-cache:/cache", "trtcmp-engines:/data/engines"]
# For a nightly run, add a pipeline schedule under Build > Pipeline schedules.
gate:
  image:
    name: $TRTCMP_IMAGE
    entrypoint: [""]
  tags: [gpu]
  timeout: 3h
  variables:
    MODEL: stabilityai/stable-diffusion-xl-base-1.0
    BUNDLE: /data/engines/sdxl
    # Kept on the runner. Delete it to accept a change, and the next run that passes takes its place.
    BASELINE: /data/engines/sdxl-baseline.json
  script:
    - trtcmp build "$MODEL" --out "$BUNDLE" --precision fp8
    - if [ -f "$BASELINE" ]; then set -- --baseline "$BASELINE"; else echo "No baseline yet."; fi
    - trtcmp compare "$BUNDLE" --out run --candidate fp8 --samples 64 "$@"
    - if [ ! -f "$BASELINE" ]; then cp run/report.json "$BASELINE"; fi
    - trtcmp pack "$BUNDLE" --out release --variant fp8 --slim
    - trtcmp verify release --report run
  artifacts:
    when: always
    # Add release/ if the instance's limit on artifacts allows for its gigabytes.
    paths: [run/]
    reports:
      junit: run/junit.xml
