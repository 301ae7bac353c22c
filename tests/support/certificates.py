"""Certificates for localhost, generated with OpenSSL."""

import subprocess


def write_certificates(directory):
    """Write a CA, `server` and `client` certificates that it signs, and the self-signing_options `stranger`."""
    directory.mkdir(parents=True, exist_ok=True)
    signing_options = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    for name, options in {"ca": [], "stranger": [], "server": signing_options, "client": signing_options}.items():
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} "
        command += f"-keyout {name}.key -out {name}.pem -addext subjectAltName=DNS:localhost"
        subprocess.run([*command.split(), *options], cwd=directory, check=True, capture_output=True)
    return directory
