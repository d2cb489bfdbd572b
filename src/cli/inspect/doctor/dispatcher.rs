//! Whether this host can send builds to its remote builders.

use governor::text::label;

use super::{Problems, fine, note};
use crate::cli::arguments::Doctor;
use crate::daemon::{NIX, Nix};
use crate::fleet::machines::Reader;
use crate::fleet::{Builder, Roster, is_served};
use crate::host;

pub(super) async fn examine(arguments: &Doctor, problems: &mut Problems) {
    let Doctor { builders: list, directory, .. } = arguments;
    if is_served(directory) {
        fine("`fleet serve` is running");
    } else {
        problems.add("`fleet serve` is not running; start buildgovernor-fleet, or install it with `buildgovernor setup --fleet`");
    }
    let mut reader = Reader::new(Builder::new);
    let builders = match reader.file(&list.machines) {
        Ok(builders) => builders,
        Err(refusal) => return problems.add(format!("{refusal:#}")),
    };
    reader.warnings.iter().for_each(note);
    if builders.is_empty() {
        note(format_args!("{} lists no builder", list.machines.display()));
    }
    let hint = if host::is_root() { "" } else { " (run this as root, to use root's ssh keys)" };
    for builder in Roster::connect(builders, &list.remote_program).await.builders() {
        let finding = format!("{}: {}", label(&builder.machine.uri), builder.state());
        match &builder.view {
            _ if builder.address.is_none() => note(finding),
            Err(_) => problems.add(finding + hint),
            Ok(view) if !view.accepting && builder.view_for(&NIX).is_err() => {
                problems.add(finding + "; start it there")
            }
            Ok(view) if !view.accepting || !view.stopped_daemons.is_empty() => note(finding),
            Ok(_) => fine(finding),
        }
    }
    let Some(nix) = Nix::read() else { return };
    let machines = directory.join("nix-machines").display().to_string();
    let has = |setting: &str, part: &str| nix.get(setting).is_some_and(|it| it.contains(part));
    match (has("builders", &machines), has("build-hook", "buildgovernor")) {
        (false, _) => note(format_args!(
            "Nix does not use these builders; for that, set `builders = @{machines}`"
        )),
        (true, false) => {
            note("Nix chooses a builder by its slots alone, since `build-hook` is not ours")
        }
        (true, true) => fine("Nix sends each build where it fits"),
    }
}
