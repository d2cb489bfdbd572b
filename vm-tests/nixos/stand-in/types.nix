# The option types that nixos/ and the stand-in system use.
with builtins;

let
  inherit (import ./modules.nix) resolve resolveTree showPath;

  scalar = description: check: {
    inherit description check;
    merge =
      path: values:
      if all (value: toJSON value == toJSON (head values)) (tail values) then
        head values
      else
        throw "The option `${showPath path}' has conflicting definitions.";
  };
in
rec {
  bool = scalar "boolean" isBool;
  int = scalar "integer" isInt;
  float = scalar "floating point number" isFloat;
  str = scalar "string" isString;
  nonEmptyStr = scalar "non-empty string" (value: isString value && value != "");
  strMatching = pattern: scalar "string matching ${pattern}" (value: isString value && match pattern value != null);
  enum = values: scalar "one of ${toJSON values}" (value: elem value values);
  package = scalar "package" (value: value.type or null == "derivation");
  lines = str // {
    merge = _: concatStringsSep "\n";
  };

  either = left: right: {
    description = "${left.description} or ${right.description}";
    check = value: left.check value || right.check value;
    merge = path: values: resolve path (if all left.check values then left else right) values;
  };
  oneOf = types: foldl' either (head types) (tail types);
  nullOr = either (scalar "null" isNull);

  listOf = element: {
    description = "list of ${element.description}";
    check = isList;
    merge = path: lists: map (value: resolve (path ++ [ "*" ]) element [ value ]) (concatLists lists);
  };
  nonEmptyListOf =
    element:
    listOf element
    // {
      description = "non-empty list of ${element.description}";
      check = value: isList value && value != [ ];
    };

  attrsOf = element: {
    description = "attribute set of ${element.description}";
    check = isAttrs;
    merge = path: zipAttrsWith (name: resolve (path ++ [ name ]) element);
  };
  submodule = module: {
    description = "submodule";
    check = isAttrs;
    merge = path: resolveTree path [ module.options ];
  };
}
