# Copy into .gitlab-ci.yml, beside an lpconvert.yaml that writes to build/.
# Set the CI/CD variable LPCONVERT_URL to lpconvert's git URL, ending in @COMMIT.
convert-models:
  image: python:3.11
  script:
    - python -m venv .venv
    - .venv/bin/pip install --quiet "git+${LPCONVERT_URL:?}"
    - .venv/bin/lpconvert run --jobs 2 --report build/summary.xml
  # With the last run's outputs in place, the models that have not changed are skipped.
  cache:
    key: lpconvert-$CI_COMMIT_REF_SLUG
    paths: [build]
    when: always
  artifacts:
    when: always
    paths: [build]
    reports:
      junit: build/summary.xml
