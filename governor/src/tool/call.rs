//! Reading a tool's command line.

use crate::text::label;

/// The first of these that a call has names its job. gcc's own `-o` is a temporary file.
const NAMING_OPTIONS: [&str; 5] = ["--crate-name", "-dumpbase", "-main-file-name", "-o", "-p"];
/// In bytes, which bounds the size of history.
const LONGEST_NAME: usize = 64;
/// With any of these, a compiler talks to something that would notice a second try.
const UNREPEATABLE_OPTIONS: [&str; 3] = ["-fplugin", "-fmodule", "-fwpa"];
const UNREPEATABLE_VARIABLES: [&str; 3] =
    ["DEPENDENCIES_OUTPUT=", "SUNPRO_DEPENDENCIES=", "CXX_MODULE_MAPPER="];

/// One run of a tool, as history knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub program: String,
    /// What it makes, without the directories that change from one version to the next.
    pub output: String,
}

impl Call {
    pub fn new(program: String, arguments: &[String]) -> Self {
        let named = NAMING_OPTIONS.iter().find_map(|option| value_of(option, arguments));
        let file = named.and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        // As in libfoo.so.1.2.3, and in cargo's foo-0123456789abcdef.
        let file = file.find(".so.").map_or(file, |at| &file[..at + ".so".len()]);
        let is_hash = |text: &str| text.len() == 16 && text.chars().all(|c| c.is_ascii_hexdigit());
        let file = file.rsplit_once('-').filter(|(_, last)| is_hash(last)).map_or(file, |it| it.0);
        let mut output = label(file);
        while output.len() > LONGEST_NAME {
            output.pop();
        }
        Self { program, output }
    }

    /// Whether this is a form of call that makes the same files if it is begun again. That also
    /// depends on what it has done so far, which the holder looks into.
    pub fn can_repeat(program: &str, arguments: &[String], environment: &[String]) -> bool {
        let has = |prefix: &&str| arguments.iter().any(|word| word.starts_with(prefix));
        let is_set = |name: &&str| environment.iter().any(|word| word.starts_with(name));
        let is_stream =
            |word: &str| word == "-" || word.contains("/dev/") || word.contains("/proc/");
        let mut pairs = arguments.iter().zip(arguments.iter().skip(1));
        let reads_stream = pairs.any(|(before, word)| before != "-o" && is_stream(word));
        // The options in a file could be any, but those of ltrans are gcc's own.
        let is_known_form = match program {
            "cc1" | "cc1plus" => !has(&"@"),
            "lto1" => has(&"-fltrans") && !has(&"-fltrans-output-list"),
            "as" => !has(&"@") && !Self::is_fed(program, arguments),
            "ld.bfd" => !has(&"@") && !has_other_plugin(arguments),
            _ => false,
        };
        is_known_form
            && !reads_stream
            && !UNREPEATABLE_OPTIONS.iter().any(has)
            && !UNREPEATABLE_VARIABLES.iter().any(is_set)
    }

    /// An assembler under `gcc -pipe` is not a job of its own, since its compiler waits for it. Only
    /// the form in which gcc names a file is sure to read no pipe.
    pub fn is_fed(program: &str, arguments: &[String]) -> bool {
        let is_source = |word: &String| word.ends_with(".s") && !word.starts_with('-');
        program == "as"
            && !matches!(arguments, [.., option, _, last] if option == "-o" && is_source(last))
    }

    /// The file that it writes, as it was named.
    pub fn output_path(arguments: &[String]) -> Option<&str> {
        value_of("-o", arguments)
    }
}

impl std::fmt::Display for Call {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}", format!("{} {}", self.program, self.output).trim_end())
    }
}

/// gcc passes its own plugin to every link. That acts only under LTO, and then it first writes a
/// file, which rules a rewind out.
fn has_other_plugin(arguments: &[String]) -> bool {
    let is_plugin = |word: &str| word.trim_start_matches('-').split('=').next() == Some("plugin");
    let is_gccs = |at: usize| arguments.get(at).is_some_and(|it| it.ends_with("/liblto_plugin.so"));
    arguments
        .iter()
        .enumerate()
        .any(|(at, word)| word.starts_with('-') && is_plugin(word) && !is_gccs(at + 1))
}

fn value_of<'a>(option: &str, arguments: &'a [String]) -> Option<&'a str> {
    arguments.windows(2).rfind(|pair| pair[0] == option).map(|pair| pair[1].as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(str::to_owned).collect()
    }

    #[test]
    fn a_job_has_the_same_name_in_the_next_version() {
        for (line, output) in [
            ("cc1 -quiet /b/z-1.3/a.c -dumpbase a.c -o /tmp/ccXb3k.s", "a.c"),
            ("ld -shared -o .libs/libz.so.1.3.1 a.o", "libz.so"),
            ("ld -o /b/deps/rg-0123456789abcdef a.o", "rg"),
            ("rustc --crate-name clap -o x", "clap"),
            ("clang -c a.c", ""),
            (&format!("ld -o {}", "é".repeat(99)), &"é".repeat(32)),
        ] {
            assert_eq!(Call::new(String::new(), &words(line)).output, output);
        }
    }

    #[test]
    fn only_known_forms_can_be_repeated() {
        let can = |line: &str, variable: &str| {
            Call::can_repeat(&words(line)[0], &words(line), &words(variable))
        };
        for safe in [
            "cc1 a.c -o a.s",
            "cc1plus a.cc -o -",
            "lto1 -fltrans @x",
            "as -o a.o a.s",
            "ld.bfd -plugin /gcc/liblto_plugin.so -plugin-opt=x -o a a.o",
        ] {
            assert!(can(safe, "A=b"), "{safe}");
        }
        for hazard in [
            "cc1 - -o a.s",
            "cc1 /dev/stdin -o a.s",
            "cc1 -include /proc/self/fd/3 a.c",
            "cc1 @options",
            "cc1 a.c -fplugin=./p.so",
            "cc1plus a.cc -fmodules-ts",
            "lto1 -fwpa=2 -fltrans-output-list=x @x",
            "as -o a.o",
            "as -adhln=a.s -o a.o",
            "as --64 -o a.s",
            "ld.bfd -plugin /lib/LLVMgold.so -o a a.o",
            "ld.gold -o a a.o",
            "lld -o a a.o",
            "mold -o a a.o",
            "clang -c a.c",
            "rustc a.rs",
            "go-compile a.go",
            "go-link -o a a.a",
            "cc1plus a.cc -fmodule-mapper=|server",
            "ghc a.hs",
        ] {
            assert!(!can(hazard, "A=b"), "{hazard}");
        }
        for name in ["DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES", "CXX_MODULE_MAPPER"] {
            assert!(!can("cc1 a.c", &format!("{name}=a")), "{name}");
        }
    }

    #[test]
    fn fuzz_calls() {
        crate::fuzz::text(
            &["/bin/.x-y-z-ld-2-real -o é/a.so.1 -dumpbase b-0123456789abcdef"],
            |line| {
                let arguments = words(line);
                let call = Call::new(super::super::program_name(&arguments[0]), &arguments);
                crate::fuzz::assert_plain(&format!("{}{}", call.program, call.output));
                !call.output.is_empty()
            },
        );
    }
}
