# Six builds for docs/walkthrough.md. They need nothing but the sandbox's shell.
# Nix builds each only once, so give another `version` to build them again.
{
  version ? "1",
  seconds ? "20",
}:
let
  # Each doubling of a string doubles the memory.
  package =
    name: doublings:
    derivation {
      name = "${name}-${version}";
      system = builtins.currentSystem;
      builder = "/bin/sh";
      args = [
        "-c"
        ''
          text=x count=0
          while [ $((count += 1)) -le ${toString doublings} ]; do text=$text$text; done
          clock() { read -r now _ </proc/uptime; now=''${now%.*}; }
          clock; end=$((now + ${seconds}))
          while [ "$now" -lt $end ]; do clock; done
          : >"$out"
        ''
      ];
    };
in
[
  (package "browser" 26)
  (package "compiler" 26)
  (package "database" 25)
  (package "editor" 24)
  (package "shell" 22)
  (package "tool" 22)
]
