final: _: {
  buildgovernor = final.callPackage ./package.nix { };
}
