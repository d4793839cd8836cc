name: lpconvert
description: Convert the ONNX models that a job file lists, and fail if one loses accuracy.
branding:
  icon: minimize-2
  color: blue

inputs:
  file:
    description: The job file.
    default: lpconvert.yaml
  jobs:
    description: How many models to convert at once.
    default: "1"
  force:
    description: Set to true to convert even the models that have not changed.
    default: "false"
  plan:
    description: A folder of saved plans to replay.
    default: ""
  report:
    description: Also write the summary to this .json, .md or .xml (JUnit) file.
    default: ""
  extras:
    description: Extras of lpconvert to install, such as images.
    default: ""
  requirements:
    description: A requirements file with what your loader and metric import.
    default: ""
  python-version:
    description: The Python that runs lpconvert. The job's own is left as it is.
    default: "3.11"

# Inputs reach the scripts only through the environment, so that none can be read as code.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - name: Install lpconvert
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
        REQUIREMENTS: ${{ inputs.requirements }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/lpconvert"
        packages=("$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}")
        if [ -n "$REQUIREMENTS" ]; then packages+=("--requirement=$REQUIREMENTS"); fi
        "$RUNNER_TEMP/lpconvert/bin/pip" install --quiet --disable-pip-version-check "${packages[@]}"

    - name: Convert the models
      shell: bash
      env:
        FILE: ${{ inputs.file }}
        JOBS: ${{ inputs.jobs }}
        FORCE: ${{ inputs.force }}
        PLAN: ${{ inputs.plan }}
        REPORT: ${{ inputs.report }}
      run: |
        flags=("--jobs=$JOBS")
        if [ "$FORCE" = true ]; then flags+=(--force); fi
        if [ -n "$PLAN" ]; then flags+=("--plan=$PLAN"); fi
        if [ -n "$REPORT" ]; then flags+=("--report=$REPORT"); fi
        "$RUNNER_TEMP/lpconvert/bin/lpconvert" run "${flags[@]}" -- "$FILE"
