name: dltop
description: Record a deep-learning run, and fail the job if it wastes more than its budgets allow

inputs:
  command:
    description: The shell command to record, such as `python train.py --steps 10`
    required: true
  arguments:
    description: Thresholds and other arguments of `dltop check`, such as `--deny repeated-op`
    default: ""
  record-arguments:
    description: Further arguments of `dltop record`, such as `--watch nan`
    default: ""
  wheel:
    description: >-
      A wheel of dltop or a folder of wheels, as a path or a URL. The default is the wheel in the
      release whose tag names this action
    default: ""
  upload-sarif:
    description: "Whether to send the findings to code scanning, which needs `security-events: write`"
    default: "true"
  category:
    description: What code scanning files the findings under. Each use in a workflow needs its own
    default: dltop

outputs:
  status:
    description: The exit status of `dltop check`
    value: ${{ steps.check.outputs.status }}
  trace:
    description: The path of the trace
    value: ${{ steps.check.outputs.trace }}

runs:
  using: composite
  steps:
    - name: Install dltop
      shell: bash
      run: '"$GITHUB_ACTION_PATH/scripts/action/install"'
      env:
        WHEEL: ${{ inputs.wheel }}
        REPOSITORY: ${{ github.action_repository }}
        TAG: ${{ github.action_ref }}
        GH_TOKEN: ${{ github.token }}
    - name: Record and check
      id: check
      shell: bash
      run: '"$GITHUB_ACTION_PATH/scripts/action/check" "$COMMAND" "$ARGUMENTS" "$RECORD_ARGUMENTS"'
      env:
        COMMAND: ${{ inputs.command }}
        ARGUMENTS: ${{ inputs.arguments }}
        RECORD_ARGUMENTS: ${{ inputs.record-arguments }}
    - name: Upload the findings
      if: ${{ !cancelled() && inputs.upload-sarif == 'true' && steps.check.outputs.sarif != '' }}
      uses: github/codeql-action/upload-sarif@v4
      with:
        sarif_file: ${{ steps.check.outputs.sarif }}
        category: ${{ inputs.category }}
