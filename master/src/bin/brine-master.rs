fn main() -> std::process::ExitCode {
    brine_common::cli::exit(brine_master::commands::master::main())
}
