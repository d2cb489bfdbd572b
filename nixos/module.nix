{
  imports = [
    ./agent.nix
    ./assertions.nix
    ./distcc.nix
    ./fleet.nix
    ./guix-daemon.nix
    ./nix-daemon.nix
    ./options.nix
  ];
}
