fn main() -> std::process::ExitCode {
    buildgovernor::main()
}
