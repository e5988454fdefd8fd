# Perdure with one project, for both `perdure serve` and `perdure worker`. See docs/deploying.md.
FROM python:3.11-slim

WORKDIR /src
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint requirements.lock \
    '.[server,postgres,temporal,otel,encryption]'

# A folder with a langgraph.json, and a requirements.txt if its graphs need more.
ARG PROJECT=examples
WORKDIR /app
COPY ${PROJECT} .
RUN if [ -f requirements.txt ]; then pip install --no-cache-dir -r requirements.txt; fi

RUN useradd --create-home --uid 1000 perdure && chown perdure /app
USER perdure
ENV PYTHONUNBUFFERED=1
EXPOSE 2024
ENTRYPOINT ["perdure"]
CMD ["serve", "--host", "0.0.0.0"]
