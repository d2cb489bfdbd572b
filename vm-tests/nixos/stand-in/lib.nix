# Stands in for nixpkgs' `lib`, which the test guests do not have.
with builtins;

let
  modules = import ./modules.nix;

  lib = {
    inherit concatStringsSep elem filter head mapAttrs;
    inherit (modules) mkAfter mkBefore mkDefault mkIf mkMerge mkOption mkOverride;

    types = import ./types.nix;
    evalModules = modules.evalModulesWith lib;
    literalExpression = text: text;
    literalMD = text: text;
    mkEnableOption =
      description:
      lib.mkOption {
        inherit description;
        type = lib.types.bool;
        default = false;
      };

    count = predicate: list: length (filter predicate list);
    max = one: other: if one > other then one else other;
    min = one: other: if one < other then one else other;
    range = first: last: genList (index: first + index) (last - first + 1);
    genAttrs = names: valueOf: listToAttrs (map (name: { inherit name; value = valueOf name; }) names);
    unique = foldl' (seen: value: if elem value seen then seen else seen ++ [ value ]) [ ];
    mapAttrsToList = function: set: attrValues (mapAttrs function set);
    filterAttrs = keep: set: removeAttrs set (filter (name: !keep name set.${name}) (attrNames set));
    importTOML = file: fromTOML (readFile file);
    escapeShellArgs =
      words: toString (map (word: "'${builtins.replaceStrings [ "'" ] [ "'\\''" ] word}'") words);
    optional = condition: item: if condition then [ item ] else [ ];
    getExe = package: "${package}/bin/${package.meta.mainProgram}";
  };
in
lib
