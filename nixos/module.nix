{
  imports = [
    ./agent.nix
    ./assertions.nix
    ./distcc.nix
    ./guix-daemon.nix
    ./nix-daemon.nix
    ./options.nix
  ];
}
