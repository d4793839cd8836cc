# Copy to .github/workflows/models.yml, beside an lpconvert.yaml that writes to build/.
# Set two repository variables: LPCONVERT_REPOSITORY (owner/name) and LPCONVERT_REF (a commit).
name: Convert models
on: [push, pull_request]
permissions:
  contents: read

jobs:
  convert:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/checkout@v5
        with:
          repository: ${{ vars.LPCONVERT_REPOSITORY }}
          ref: ${{ vars.LPCONVERT_REF }}
          path: .lpconvert
      # With the last run's outputs in place, the models that have not changed are skipped.
      - uses: actions/cache@v4
        with:
          path: build
          key: lpconvert-${{ github.sha }}
          restore-keys: lpconvert-
      - uses: ./.lpconvert
        with:
          jobs: 2
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: models
          path: build
