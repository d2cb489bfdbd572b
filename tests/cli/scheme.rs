//! The Guix channel and the manual's Scheme, evaluated by the current guest's Guix.

use super::*;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

fn guile(script: &str, input: &str) -> String {
    let command = format!(
        "'{CHECKOUT}/test-kit/guest/evaluate' sh -ec 'cat >input; \
        guile --no-auto-compile -L /share/guix -L /share/vm-tests/guix /share/vm-tests/guix/{script}' <input"
    );
    let outcome = shell_for(900, &[("input", input)], &command);
    assert_eq!(outcome.code, Some(0));
    outcome.stdout
}

#[test]
#[ignore = "needs root and the guest's image"]
fn the_guix_service_folds_and_refuses_bad_values() {
    guile("service-test.scm", "");
}

#[test]
#[ignore = "needs root and the guest's image"]
fn the_manuals_scheme_examples_evaluate() {
    let page = std::fs::read_to_string(format!("{CHECKOUT}/docs/guix.md")).unwrap();
    let blocks = page.split("```scheme\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let examples: Vec<&str> = blocks.collect();
    assert_eq!(guile("manual.scm input", &examples.concat()).trim(), examples.len().to_string());
}
