//! The header is what the source says, and a C program gets right results through it.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file(format!("{CRATE}/cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(format!("{CRATE}/src/lib.rs")).generate();
    let mut header = Vec::new();
    bindings.unwrap().write(&mut header);
    let path = format!("{CRATE}/include/fmha.h");
    if env::var_os("FMHA_BLESS").is_some() {
        fs::write(&path, &header).unwrap();
    }
    assert!(fs::read(path).unwrap() == header, "fmha.h is stale: run this test with FMHA_BLESS=1");
}

/// Builds `tests/NAME.c`, and runs it with each device's name.
fn run(name: &str, devices: &[&str]) {
    let test = env::current_exe().unwrap();
    let libraries = test.parent().unwrap().display();
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("c-{name}"));
    let mut compile = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    compile
        .args(["-std=c11", "-Wall", "-Wextra", "-Werror", "-Iinclude", &format!("tests/{name}.c"), "-o"])
        .arg(&program);
    compile.args([&format!("-L{libraries}"), &format!("-Wl,-rpath,{libraries}"), "-lfmha_c", "-lm"]);
    assert!(compile.current_dir(CRATE).status().unwrap().success());
    for device in devices {
        assert!(Command::new(&program).arg(device).status().unwrap().success(), "on {device}");
    }
}

#[test]
fn a_c_program_runs_on_every_device_that_is_there() {
    run("program", &["sim80", "sim90", "sim100"]);
    // A GPU that is there and will not open is a failure.
    if !matches!(fmha::Device::open("cuda"), Err(fmha::Error::NoDevice(_))) {
        run("program", &["cuda"]);
    }
}

#[test]
fn rows_are_normalised_rotated_appended_and_compressed() {
    run("rows", &["sim90"]);
}

#[test]
fn caches_are_taken_as_servers_keep_them() {
    run("caches", &["sim90"]);
}

#[test]
fn descriptions_of_older_and_newer_headers_work() {
    run("sizes", &["sim90"]);
}

#[test]
#[cfg(target_os = "linux")]
fn running_out_of_memory_is_a_status() {
    run("memory", &["sim90"]);
}
