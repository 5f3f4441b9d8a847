dltop completions fish | source
