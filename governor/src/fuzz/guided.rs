//! Hands a parser to libFuzzer. Only `scripts/fuzz` builds this.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::fs;
use std::path::PathBuf;

type Parser<'a> = &'a dyn Fn(&[u8]) -> bool;
type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;

thread_local! {
    static PARSER: Cell<Option<Parser<'static>>> = const { Cell::new(None) };
    /// A test may fuzz several parsers, and each has a corpus of its own.
    static PARSERS_SO_FAR: Cell<u32> = const { Cell::new(0) };
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    PARSER.get().unwrap()(input);
});

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(argc: *mut c_int, argv: *mut *const *const c_char, f: Callback)
    -> c_int;
}

unsafe extern "C" fn test_one_input(data: *const u8, size: usize) -> c_int {
    // SAFETY: libFuzzer passes `size` readable bytes.
    unsafe { libfuzzer_sys::test_input_wrap(data, size) }
}

pub fn run(examples: &[&[u8]], parse: Parser<'_>) {
    let test = std::thread::current().name().unwrap().replace("::", ".");
    let name = format!("{test}.{}", PARSERS_SO_FAR.replace(PARSERS_SO_FAR.get() + 1));
    let directory = PathBuf::from(std::env::var("FUZZ_DIRECTORY").unwrap());
    let (corpus, dictionary) = (directory.join("corpus").join(&name), directory.join("dictionary"));
    fs::create_dir_all(&corpus).unwrap();
    for (index, example) in examples.iter().enumerate() {
        fs::write(corpus.join(format!("example-{index}")), example).unwrap();
    }
    fs::write(&dictionary, String::from_iter(super::TROUBLE.iter().map(dictionary_line))).unwrap();
    let mut words: Vec<String> = vec![
        name.clone(),
        corpus.display().to_string(),
        format!("-dict={}", dictionary.display()),
        format!("-artifact_prefix={}/{name}.", directory.display()),
        format!("-max_len={}", super::MOST_BYTES),
    ];
    words.extend(std::env::var("FUZZ_OPTIONS").unwrap().split_whitespace().map(str::to_owned));
    assert!(drive_in_child(words, parse), "libFuzzer found a fault in {name}");
}

fn dictionary_line(word: &&[u8]) -> String {
    format!("\"{}\"\n", String::from_iter(word.iter().map(|byte| format!("\\x{byte:02x}"))))
}

/// libFuzzer runs only once in a process, and ends it.
fn drive_in_child(words: Vec<String>, parse: Parser<'_>) -> bool {
    let words: Vec<CString> = words.into_iter().map(|word| CString::new(word).unwrap()).collect();
    let pointers: Vec<*const c_char> = words.iter().map(|word| word.as_ptr()).collect();
    let mut status: c_int = -1;
    // SAFETY: the script runs one test at a time, so no other thread holds a lock at the fork. The
    // child never leaves this block, so `parse` and the words outlive every use of them.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            PARSER.set(Some(std::mem::transmute::<Parser<'_>, Parser<'static>>(parse)));
            let (mut argc, mut argv) = (pointers.len() as c_int, pointers.as_ptr());
            libc::_exit(LLVMFuzzerRunDriver(&mut argc, &mut argv, test_one_input));
        }
        child > 0 && libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}
