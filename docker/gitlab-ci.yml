# Copy into .gitlab-ci.yml. Set the CI/CD variable TRTCMP_IMAGE to where you pushed the image.
# In the runner's config.toml, under [runners.docker]:
#   gpus = "all"
#   volumes = ["trtcmp-cache:/cache", "trtcmp-engines:/data/engines"]
gate:
  image:
    name: $TRTCMP_IMAGE
    entrypoint: [""]
  tags: [gpu]
  timeout: 3h
  variables:
    MODEL: stabilityai/stable-diffusion-xl-base-1.0
    BUNDLE: /data/engines/sdxl
  script:
    - trtcmp build "$MODEL" --out "$BUNDLE" --precision fp8
    - trtcmp compare "$BUNDLE" --out run --candidate fp8 --samples 64
    - trtcmp pack "$BUNDLE" --out release --variant fp8 --slim
    - trtcmp verify release --report run
  artifacts:
    when: always
    # Add release/ if the instance's limit on artifacts allows for its gigabytes.
    paths: [run/]
    reports:
      junit: run/junit.xml
