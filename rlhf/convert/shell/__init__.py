"""Works out the commands of a Bash script without running any of it.

The parser is our own because tree-sitter-bash misreads `x=$A/b/$C/d`, which launch scripts are
full of, and bashlex has no arrays or arithmetic.
"""
