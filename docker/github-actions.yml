# Copy to .github/workflows/. Set the repository variable TRTCMP_IMAGE to where you pushed the image.
name: engines

on:
  push:
    branches: [main]
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gate:
    runs-on: [self-hosted, linux, x64] # add the label of your runners that have a GPU
    timeout-minutes: 180
    container:
      image: ${{ vars.TRTCMP_IMAGE }}
      # The runner mounts its workspace into the container: give --user the id that owns it.
      options: --gpus all --shm-size 8g --user 1001
      volumes:
        - /srv/trtcmp/cache:/cache
        - /srv/trtcmp/engines:/data/engines
    env:
      MODEL: stabilityai/stable-diffusion-xl-base-1.0
      BUNDLE: /data/engines/sdxl
      # Kept on the runner. Delete it to accept a change, and the next run that passes takes its place.
      BASELINE: /data/engines/sdxl-baseline.json
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
    steps:
      - name: Clear the last job's files
        run: rm -rf run release
      - name: Build
        run: trtcmp build "$MODEL" --out "$BUNDLE" --precision fp8
      - name: Compare
        run: |
          if [ -f "$BASELINE" ]; then set -- --baseline "$BASELINE"; else echo "No baseline yet."; fi
          trtcmp compare "$BUNDLE" --out run --candidate fp8 --samples 64 "$@"
      - name: Keep the first run that passes as the baseline
        run: if [ ! -f "$BASELINE" ]; then cp run/report.json "$BASELINE"; fi
      - name: Pack the plans that passed
        run: |
          trtcmp pack "$BUNDLE" --out release --variant fp8 --slim
          trtcmp verify release --report run
      - name: Show the summary
        if: ${{ !cancelled() }}
        run: if [ -f run/summary.md ]; then cat run/summary.md >> "$GITHUB_STEP_SUMMARY"; fi
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: run
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: release
          compression-level: 0
