# As much of a module system as nixos/ uses. It rejects undeclared options and wrong types.
with builtins;

rec {
  mkIf = condition: content: {
    _type = "if";
    inherit condition content;
  };
  mkMerge = contents: {
    _type = "merge";
    inherit contents;
  };
  ranked = rank: content: {
    _type = "ranked";
    inherit rank content;
  };
  mkOverride = ranked;
  mkDefault = ranked 1000;
  mkBefore = content: {
    _type = "before";
    inherit content;
  };
  mkAfter = content: {
    _type = "after";
    inherit content;
  };
  mkOption =
    {
      type,
      default ? null,
      defaultText ? null,
      description ? null,
      example ? null,
    }@option:
    option // { _type = "option"; };

  is = marker: value: isAttrs value && value._type or null == marker;
  showPath = concatStringsSep ".";

  # The definitions that count, in order: those of the best rank whose conditions hold.
  winners =
    definitions:
    let
      holding =
        value:
        if is "merge" value then
          concatMap holding value.contents
        else if is "if" value then
          if value.condition then holding value.content else [ ]
        else
          [ value ];
      all = map (value: if is "ranked" value then value else ranked 0 value) (concatMap holding definitions);
      best = foldl' (rank: value: if value.rank < rank then value.rank else rank) 9999 all;
      values = catAttrs "content" (filter (value: value.rank == best) all);
      marked = marker: catAttrs "content" (filter (is marker) values);
    in
    marked "before" ++ filter (value: !is "before" value && !is "after" value) values ++ marked "after";

  resolve =
    path: type: definitions:
    let
      values = winners definitions;
    in
    if values == [ ] then
      throw "The option `${showPath path}' has no value."
    else if !all type.check values then
      throw "A definition for option `${showPath path}' is not of type `${type.description}'."
    else
      type.merge path values;

  # Moves a condition down to the attributes, so that it is not asked before they are.
  pushDown =
    value:
    if is "merge" value then
      concatMap pushDown value.contents
    else if is "if" value then
      map (mapAttrs (_: mkIf value.condition)) (pushDown value.content)
    else
      [ value ];

  resolveTree =
    path: declarations: definitions:
    let
      option = head declarations;
      declared = zipAttrsWith (_: values: values) declarations;
      defined = zipAttrsWith (_: values: values) (concatMap pushDown definitions);
      unknown = attrNames (removeAttrs defined (attrNames declared));
    in
    if is "option" option then
      resolve path option.type (definitions ++ (if option ? default then [ (ranked 1500 option.default) ] else [ ]))
    else if unknown != [ ] then
      throw "The option `${showPath (path ++ [ (head unknown) ])}' does not exist."
    else
      mapAttrs (name: nested: resolveTree (path ++ [ name ]) nested defined.${name} or [ ]) declared;

  evalModulesWith =
    lib:
    { modules, specialArgs }:
    let
      load =
        source:
        let
          value = if isPath source then import source else source;
          module = if isFunction value then value (specialArgs // { inherit config lib options; }) else value;
          shorthand = !(module ? options || module ? config);
        in
        concatMap load module.imports or [ ]
        ++ [ (if shorthand then { config = removeAttrs module [ "imports" ]; } else module) ];
      loaded = concatMap load modules;
      options.services = foldl' (all: own: all // own.services or { }) { } (catAttrs "options" loaded);
      config = resolveTree [ ] (catAttrs "options" loaded) (catAttrs "config" loaded);
    in
    {
      inherit config;
    };
}
