# What every recipe shares. A recipe defines `usage` and `recipe`, its own folder, before it reads this.
# shellcheck shell=bash

root=${recipe%/egs/*}
# This checkout's programs, on the active virtual environment or else the one that `make demo` sets up.
export PATH=$root/bin:${VIRTUAL_ENV:-$root/.venv}/bin:$PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

fail() { echo "$0: $1" >&2; exit 1; }

# read_options 'NAME...' ARGUMENT...: sets the variable of each --NAME VALUE or --NAME=VALUE, with _ for -.
# Every recipe has the options dir and srand, and one that starts with epochs.
read_options() {
  local names=" $1 " name
  shift
  while (($#)); do
    case $1 in
      -h | --help) usage; exit ;;
      --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    esac
    name=${1#--}
    [[ $1 =~ ^--[a-z-]+$ && $names == *" $name "* ]] || { usage >&2; fail "unknown argument $1"; }
    [[ -n ${2-} ]] || fail "$1 needs a value"
    [[ $name != epochs* || $2 =~ ^[1-9][0-9]*$ ]] || fail "$1 must be a positive integer, not $2"
    [[ $name != srand || $2 =~ ^(0|[1-9][0-9]{0,4})$ ]] || fail "$1 must be an integer from 0 to 99999, not $2"
    printf -v "${name//-/_}" %s "$2"
    shift 2
  done
  [[ $dir == /* ]] || dir=$PWD/$dir
}

# step NAME COMMAND...: runs the command with its messages in log/NAME.log, and shows them if it fails.
step() {
  local log=log/$1.log status
  # Under `||` or `if`, bash would let a function go on after one of its commands failed.
  set +e
  (set -e; "${@:2}") 2> "$log"
  status=$?
  set -e
  ((status == 0)) || { tail -n 20 "$log" >&2; fail "step $1 failed; its log is $PWD/$log"; }
}
