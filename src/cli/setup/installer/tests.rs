use std::os::unix::fs::symlink;

use super::*;

struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Each is another run of `setup`.
    fn installer(&self) -> Installer {
        Installer::open(&self.path("state/setup"), false).unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn setup(&self, name: &str, text: &str) -> Result<bool> {
        self.installer().write(&self.path(name), text.as_bytes(), 0o644)
    }

    fn edit(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }
}

#[test]
fn taking_our_lines_out_leaves_the_users() {
    assert_eq!(without(b"a = 1\nours\n".to_vec(), "\nours\n"), b"a = 1");
    assert_eq!(without(b"a = 1\nours\nb = 2\n".to_vec(), "\nours\n"), b"a = 1\nb = 2\n");
    assert_eq!(without(b"a = 1\n".to_vec(), "ours\n"), b"a = 1\n");
}

#[test]
fn an_edit_outlives_a_repeat_an_upgrade_and_an_undo() {
    let host = Host::new();
    host.edit("unit", "original");
    assert!(host.setup("unit", "A=1\n").unwrap() && host.setup("unit", "A=2\n").unwrap());
    host.edit("unit", "A=3\nB=1\n");
    assert!(!host.setup("unit", "A=2\n").unwrap());
    assert!(!host.setup("unit", "# New.\nB=1\n").unwrap());
    assert!(host.setup("unit", "C=1\n").unwrap_err().to_string().contains("was edited"));
    assert!(!host.installer().write_defaults(&host.path("unit"), b"C=1\n").unwrap());
    assert_eq!(host.read("unit"), "A=3\nB=1\n");

    host.edit("unit.saved-1", "earlier");
    host.installer().restore_everything().unwrap();
    let left = ["unit", "unit.saved-1", "unit.saved-2"].map(|name| host.read(name));
    assert_eq!(left, ["original", "earlier", "A=3\nB=1\n"]);
}

#[test]
fn a_link_in_the_programs_place_is_moved_aside() {
    let host = Host::new();
    host.edit("own", "own");
    symlink("own", host.path("program")).unwrap();
    assert!(host.installer().write_program(&host.path("program"), b"ours").unwrap());
    assert_eq!(["program", "own"].map(|name| host.read(name)), ["ours", "own"]);
    assert!(host.path("program.saved-1").is_symlink());
}

#[test]
fn a_write_that_was_noted_and_not_made_is_made_next_time() {
    let host = Host::new();
    host.edit("unit", "original");
    for (before, wanted) in [("original", "A=1"), ("A=1", "A=2")] {
        host.setup("unit", wanted).unwrap();
        host.edit("unit", before);
        assert!(host.setup("unit", wanted).unwrap());
    }
    host.installer().restore_everything().unwrap();
    assert_eq!(host.read("unit"), "original");
    assert_eq!(host.0.path().read_dir().unwrap().count(), 1);
}

#[test]
fn an_undo_that_was_cut_short_costs_no_original() {
    let host = Host::new();
    for name in ["first", "second"] {
        host.edit(name, name);
        host.setup(name, "ours").unwrap();
    }
    host.installer().restore(&host.path("first")).unwrap();
    host.setup("first", "ours").unwrap();
    host.installer().restore_everything().unwrap();
    assert_eq!(["first", "second"].map(|name| host.read(name)), ["first", "second"]);
}

#[test]
fn a_persons_draft_is_not_taken_for_ours() {
    let host = Host::new();
    host.edit("nix.conf.new", "draft");
    host.installer().append(&host.path("nix.conf"), "ours\n").unwrap();
    assert_eq!(["nix.conf", "nix.conf.new"].map(|name| host.read(name)), ["ours\n", "draft"]);
}

/// It rehearses, so that not even a fault could reach a real store.
#[test]
fn nothing_is_written_through_a_link_into_a_store() {
    for store in ["/nix/store", "/gnu/store"] {
        let host = Host::new();
        symlink(format!("{store}/absent-etc"), host.path("static")).unwrap();
        symlink("static/file", host.path("link")).unwrap();
        let mut installer = Installer::rehearsal(&host.path("state")).unwrap();
        for path in ["link", "static/file", "static/new/file"].map(|name| host.path(name)) {
            for outcome in [
                installer.append(&path, "A=1\n"),
                installer.write(&path, b"A=1\n", 0o644),
                installer.write_defaults(&path, b"A=1\n"),
                installer.write_program(&path, b"A=1\n"),
            ] {
                let refusal = outcome.unwrap_err().to_string();
                assert!(refusal.contains(store) && refusal.ends_with("\nA=1"), "{refusal}");
            }
        }
    }
}
