# Copy to .github/workflows/ in the repository that holds staging.yaml.
name: Weekly drill
on:
  schedule:
    - cron: "0 10 * * 2"
  workflow_dispatch:

permissions:
  contents: read

# A cancelled job is killed within seconds, which may be before it has resumed. So queue instead.
concurrency:
  group: drill
  cancel-in-progress: false

jobs:
  drill:
    # A runner of your own, with killswitch installed and an SSH key for staging alone.
    runs-on: [self-hosted, staging]
    steps:
      - uses: actions/checkout@v4
      - name: Halt staging, and resume it
        env:
          KILLSWITCH_PIN: ${{ secrets.STAGING_PIN }}
        run: >-
          exec killswitch drill -i staging.yaml --live --yes --confirm "SHUTDOWN STAGING"
          --max-time 5m --junit drill.xml --report drill.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: drill
          path: drill.*
