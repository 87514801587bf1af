# From the checkout's root: docker build --file docker/Dockerfile --tag trtcmp .
# Triton loads only plans of its own TensorRT release, so use the tag of the server that will serve them.
ARG NGC_TAG=26.07-py3
FROM nvcr.io/nvidia/pytorch:${NGC_TAG}

ARG EXTRAS=serve,video
RUN --mount=type=bind,target=/opt/checkout \
    python /opt/checkout/docker/install.py gpu --extras "${EXTRAS}"

# The default gate's perceptual model, so that a job needs no network. /cache is a volume, and would hide it.
ENV TRTCMP_DINOV2=/opt/dinov2-small
RUN hf download facebook/dinov2-small config.json model.safetensors --local-dir "${TRTCMP_DINOV2}" \
    && chmod --recursive a+rX "${TRTCMP_DINOV2}"

# The folders are open to any user id, so that `docker run --user` can match the owner of a mount.
RUN useradd --uid 10001 --no-create-home --home-dir /cache trtcmp \
    && install --directory --mode 1777 /cache /data /data/engines /data/runs

# A job whose GPU is lost fails, where it would otherwise calibrate and judge on the CPU.
ENV TRTCMP_RUNTIME=tensorrt \
    TRTCMP_REQUIRE=plan,latency,memory
# The base image turns TF32 on for every FP32 product, which would coarsen calibration's statistics.
ENV TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=0
# torch asks for the user's name, and an id that is not in /etc/passwd has none.
ENV HOME=/cache \
    USER=trtcmp \
    HF_HOME=/cache/huggingface \
    TRTCMP_CACHE=/cache/trtcmp

USER 10001
WORKDIR /data
VOLUME ["/cache", "/data/engines"]
EXPOSE 8000
# NVIDIA's start-up script lets the image's CUDA run on an older driver. Its banner goes to stderr, while
# descriptor 3 keeps stdout for trtcmp, so that --json prints nothing else there.
ENTRYPOINT ["/bin/sh", "-c", "exec /opt/nvidia/nvidia_entrypoint.sh /bin/sh -c 'exec trtcmp \"$@\" >&3 3>&-' trtcmp \"$@\" 3>&1 >&2", "trtcmp"]
CMD ["--help"]
