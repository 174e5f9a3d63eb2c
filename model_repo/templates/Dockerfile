# docker build -t {{ name }} .
# docker run --rm {{ "--gpus all " if cuda }}--shm-size 1g -p 127.0.0.1:8000:8000 -p 127.0.0.1:8001:8001 {{ name }}
# Python 3.12 and numpy 1, which its Python backend needs. Images before 24.11 have Python 3.10.
FROM nvcr.io/nvidia/tritonserver:26.07-py3
{% if backend == "python" %}
RUN pip install --no-cache-dir --only-binary :all: {{ requirements }}
{% endif %}
ENV ORT_DISABLE_TELEMETRY=1
COPY {{ name }} /models/{{ name }}
CMD ["tritonserver", "--model-repository=/models", "--disable-auto-complete-config"]
