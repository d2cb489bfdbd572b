{
  imports = [
    ./agent.nix
    ./assertions.nix
    ./distcc.nix
    ./fleet.nix
    ./guix-daemon.nix
    ./hydra.nix
    ./nix-daemon.nix
    ./options.nix
    ./ssh-serve.nix
  ];
}
