{
  imports = [
    ./agent.nix
    ./assertions.nix
    ./guix-daemon.nix
    ./nix-daemon.nix
    ./options.nix
  ];
}
