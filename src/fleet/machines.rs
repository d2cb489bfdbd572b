//! Nix's machines file: `#` comments, `;` between entries, `@file` includes and `-` for a default.

use std::fmt;
use std::io::{self, ErrorKind::NotFound};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use governor::config::MAX_SPEED;
use governor::text::label;

/// An expanded file has some 10 KiB for each machine.
const MAX_BYTES: u64 = 32 << 20;
const MAX_MACHINES: usize = 4096;
const MAX_FILES: usize = 256;

/// What is absent or empty here was written as `-`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub uri: String,
    pub systems: Vec<String>,
    pub key: Option<String>,
    pub max_jobs: Option<u32>,
    pub speed: Option<f64>,
    pub supported: Vec<String>,
    pub mandatory: Vec<String>,
    /// In base64.
    pub host_key: Option<String>,
}

impl Machine {
    pub fn parse(entry: &str) -> Result<Self> {
        let is_odd = |c: &char| (c.is_control() || c.is_whitespace()) && !c.is_ascii_whitespace();
        if let Some(odd) = entry.chars().find(is_odd) {
            bail!("replace its U+{:04X} with a plain space", u32::from(odd));
        }
        ensure!(!entry.contains(['#', ';', '\n']), "a machine cannot have # or ; in it");
        let key = entry.split_once('=').map(|(key, _)| key.trim());
        if let Some(key @ ("builders" | "extra-builders")) = key {
            bail!("this is a line of nix.conf; leave out `{key} =`, and keep only the machines");
        }
        let columns: Vec<&str> = entry.split_ascii_whitespace().collect();
        ensure!(
            !columns.iter().any(|column| column.ends_with(',') || column.starts_with(',')),
            "a list has a comma at its edge; write it with no spaces, as in kvm,mem:32"
        );
        ensure!(
            columns.len() <= 8,
            "it has {} columns, and there are 8: URI, systems, key, max jobs, speed, features, mandatory features and host key",
            columns.len()
        );
        let column = |index: usize| columns.get(index).copied().filter(|text| *text != "-");
        let list = |index: usize| -> Vec<String> {
            let items = column(index).into_iter().flat_map(|list| list.split(','));
            items.filter(|item| !item.is_empty()).map(str::to_owned).collect()
        };
        let uri = column(0).context("it has no URI; start it with one, such as ssh://host")?;
        Ok(Self {
            uri: uri.to_owned(),
            systems: list(1),
            key: column(2).map(str::to_owned),
            max_jobs: column(3).map(parse_max_jobs).transpose()?,
            speed: column(4).map(parse_speed).transpose()?.filter(|speed| *speed > 0.0),
            supported: list(5),
            mandatory: list(6),
            host_key: column(7).map(str::to_owned),
        })
    }

    /// Whether Nix would send a build with this system and these features to the machine.
    pub fn takes(&self, system: &str, own_system: &str, features: &[String]) -> bool {
        let is_listed =
            |word: &String| self.supported.contains(word) || self.mandatory.contains(word);
        self.has_system(system, own_system)
            && features.iter().all(is_listed)
            && self.mandatory.iter().all(|word| features.contains(word))
    }

    pub fn has_system(&self, system: &str, own_system: &str) -> bool {
        system == "builtin"
            || self.systems.iter().any(|listed| listed == system)
            || (self.systems.is_empty() && system == own_system)
    }
}

fn parse_max_jobs(text: &str) -> Result<u32> {
    let wrong = || format!("max jobs (column 4) is `{}`; write a whole number", label(text));
    text.parse().ok().with_context(wrong)
}

fn parse_speed(text: &str) -> Result<f64> {
    let wrong = || format!("the speed (column 5) is `{}`; write a number such as 2", label(text));
    text.parse().ok().filter(|speed| (0.0..=MAX_SPEED).contains(speed)).with_context(wrong)
}

/// The line of a `.pub` file.
pub fn decode_host_key(encoded: &str) -> Result<String> {
    let bytes = BASE64_STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).ok();
    let key = bytes.and_then(|bytes| Some(String::from_utf8(bytes).ok()?.trim().to_owned()));
    key.filter(|key| key.contains(' ') && !key.contains(char::is_control)).context(
        "the host key (column 8) cannot be read; write what `base64 -w0 ssh_host_ed25519_key.pub` prints",
    )
}

impl fmt::Display for Machine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns: [String; 7] = [
            self.systems.join(","),
            self.key.clone().unwrap_or_default(),
            self.max_jobs.map(|jobs| jobs.to_string()).unwrap_or_default(),
            self.speed.map(|speed| speed.to_string()).unwrap_or_default(),
            self.supported.join(","),
            self.mandatory.join(","),
            self.host_key.clone().unwrap_or_default(),
        ];
        let columns = columns.map(|text| if text.is_empty() { "-".to_owned() } else { text });
        write!(out, "{} {}", self.uri, columns.join(" "))
    }
}

/// Reads one list, with all that it includes.
pub struct Reader<T> {
    /// Every file that was looked for, even if the list was then refused.
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
    list: Vec<T>,
    /// The chain of includes that is being read.
    open: Vec<PathBuf>,
    bytes: u64,
    /// Makes an item of each machine, or refuses it.
    make: fn(Machine) -> Result<T>,
}

impl<T> Reader<T> {
    pub fn new(make: fn(Machine) -> Result<T>) -> Self {
        let (files, warnings, list, open, bytes) = Default::default();
        Self { files, warnings, list, open, bytes, make }
    }

    pub fn file(&mut self, path: &Path) -> Result<Vec<T>> {
        let bytes = self.load(path).with_context(|| format!("cannot read {}", path.display()))?;
        self.entries(path, &bytes).map(|()| std::mem::take(&mut self.list))
    }

    /// The value of Nix's `builders`, which its hook reads in the root directory.
    pub fn setting(mut self, text: &str) -> Result<Vec<T>> {
        self.entries(Path::new("/builders"), text.as_bytes()).map(|()| self.list)
    }

    fn load(&mut self, path: &Path) -> Result<Vec<u8>> {
        self.files.push(std::path::absolute(path)?);
        ensure!(self.files.len() <= MAX_FILES, "a list has at most {MAX_FILES} files");
        let found = path.metadata()?;
        ensure!(found.is_file() || path == Path::new("/dev/null"), "it is not a plain file");
        self.bytes = self.bytes.saturating_add(found.len());
        ensure!(self.bytes <= MAX_BYTES, "a list has at most 32 MiB in all");
        Ok(crate::host::read_up_to(path, found.len())?)
    }

    fn entries(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let name = path.display();
        ensure!(!bytes.contains(&0), "{name}:1: the file is UTF-16 or binary; save it as UTF-8");
        self.open.push(path.canonicalize().unwrap_or(path.to_owned()));
        let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n");
        for (index, line) in text.trim_start_matches('\u{feff}').split(['\n', '\r']).enumerate() {
            let at_line = |error: Error| anyhow!("{name}:{}: {error:#}", index + 1);
            let entries = line.split('#').take(1).flat_map(|line| line.split(';')).map(str::trim);
            for entry in entries.filter(|entry| !entry.is_empty()) {
                let Some(name) = entry.strip_prefix('@') else {
                    let warning = self.add(entry).map_err(at_line)?;
                    self.warnings.extend(warning.map(|warning| at_line(warning).to_string()));
                    continue;
                };
                let included = path.parent().unwrap_or(path).join(name.trim());
                if let Some(bytes) = self.include(&included).map_err(at_line)? {
                    self.entries(&included, &bytes)?;
                }
            }
        }
        self.open.pop();
        Ok(())
    }

    /// Returns any warning. Nix looks at a host key only when it connects, so people leave placeholders.
    fn add(&mut self, entry: &str) -> Result<Option<Error>> {
        ensure!(self.list.len() < MAX_MACHINES, "a list has at most {MAX_MACHINES} machines");
        ensure!(!entry.contains('\u{fffd}'), "this line is not UTF-8; save the file as UTF-8");
        let mut machine = Machine::parse(entry)?;
        let flaw = machine.host_key.as_deref().and_then(|key| decode_host_key(key).err());
        machine.host_key.take_if(|_| flaw.is_some());
        self.list.push((self.make)(machine)?);
        Ok(flaw.map(|flaw| anyhow!("{flaw}. Until then, known_hosts is used")))
    }

    /// Nix passes over a file that does not exist.
    fn include(&mut self, path: &Path) -> Result<Option<Vec<u8>>> {
        let name = label(&path.display().to_string());
        let is_open = path.canonicalize().is_ok_and(|real| self.open.contains(&real));
        ensure!(!is_open, "including {name} makes a cycle; remove this `@`");
        match self.load(path) {
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(NotFound) => Ok(None),
            loaded => loaded.map(Some).with_context(|| format!("cannot read {name}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(files: &[(&str, &str)]) -> Result<Vec<String>, String> {
        let directory = tempfile::tempdir().unwrap();
        files
            .iter()
            .for_each(|(name, text)| std::fs::write(directory.path().join(name), text).unwrap());
        let prefix = format!("{}/", directory.path().display());
        match Reader::new(Ok).file(&directory.path().join(files[0].0)) {
            Ok(machines) => Ok(machines.iter().map(Machine::to_string).collect()),
            Err(error) => Err(format!("{error:#}").replace(&prefix, "")),
        }
    }

    #[test]
    fn the_whole_grammar_is_read_however_it_was_saved() {
        let top = "\u{feff}# a; b\r\none ; ssh-ng://me@two:22\ti686-linux,x /k 4 1.5 kvm,mem:32 big YSBi # c\r\n\r\n@ more;@absent\r@more";
        assert_eq!(
            read(&[("top", top), ("more", "three - - - 0")]).unwrap(),
            [
                "one - - - - - - -",
                "ssh-ng://me@two:22 i686-linux,x /k 4 1.5 kvm,mem:32 big YSBi",
                "three - - - - - - -",
                "three - - - - - - -"
            ]
        );
    }

    #[test]
    fn a_malformed_entry_names_its_file_and_line() {
        for (entry, start) in [
            ("a - - many", "max jobs (column 4) is `many`"),
            ("a - - 1 -2", "the speed (column 5) is `-2`"),
            ("a - - 1 1 kvm, mem:4", "a list has a comma at its edge"),
            ("builders = ssh://a x", "this is a line of nix.conf; leave out `builders =`"),
            ("extra-builders=@/etc/nix/machines", "this is a line of nix.conf"),
            ("a - - 1 1 - - - more", "it has 9 columns"),
            ("a\u{a0}-", "replace its U+00A0"),
            ("- x", "it has no URI"),
        ] {
            let error = read(&[("top", "@more"), ("more", &format!("good\n{entry}"))]).unwrap_err();
            assert!(error.starts_with(&format!("more:2: {start}")), "{error}");
        }
    }

    #[test]
    fn includes_neither_loop_nor_explode() {
        assert_eq!(
            read(&[("a", "@b"), ("b", "host\n@./a")]).unwrap_err(),
            "b:2: including ./a makes a cycle; remove this `@`"
        );
        let wide = |next: &str| format!("@{next};").repeat(100);
        let error = read(&[("a", &wide("b")), ("b", &wide("c")), ("c", &wide("d"))]).unwrap_err();
        assert!(error.ends_with("a list has at most 256 files"), "{error}");
    }

    proptest! {
        #![proptest_config(governor::seeded(512))]

        #[test]
        fn what_parses_is_written_back_to_the_same(entry in "(([a-c,-]{1,3}|[0-9.]{1,3}|-|.)[ \t]){1,8}") {
            if let Ok(machine) = Machine::parse(&entry) {
                prop_assert_eq!(Machine::parse(&machine.to_string()).unwrap(), machine);
            }
        }
    }

    #[test]
    fn fuzz_machines() {
        let example =
            "one ; ssh-ng://me@[::1]:22?ssh-key=/k a,x /k 4 1.5 kvm,mem:32 big YSBi # c\r\n";
        governor::fuzz::text(&[example], |text| {
            // An include would read whatever file the mutation names.
            if text
                .split([';', '\n', '\r'])
                .any(|entry| entry.replace('\u{feff}', "").trim().starts_with('@'))
            {
                return false;
            }
            let machines = Reader::new(|machine| {
                crate::fleet::address::Address::of(&machine).map(|_| machine)
            })
            .setting(text);
            for machine in machines.iter().flatten() {
                assert_eq!(&Machine::parse(&machine.to_string()).unwrap(), machine);
            }
            governor::fuzz::accepted(machines)
        });
    }
}
