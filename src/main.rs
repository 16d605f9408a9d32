//! The `embarcadero` command.

fn main() -> std::process::ExitCode {
    embarcadero::cli::main()
}
