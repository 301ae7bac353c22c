"""The `model-server` command. Each subcommand imports its dependencies when it runs, so that `--help` is fast."""

from model_server.cli import audit, backups, challenges, keys, serve, zoo
from zoogate.cli import create_app, run_app

app = create_app("Serve image classifiers and their defenses over gRPC, under audited query budgets.")
app.command("add")(zoo.add_model)
app.command("list")(zoo.list_models)
app.command("remove")(zoo.remove_model)
app.command("watch")(zoo.set_detector_mode)
app.command("defenses")(zoo.list_defenses)
app.command("serve")(serve.serve_models)
app.command("backup")(backups.create_backup)
app.command("restore")(backups.restore_backup)
app.add_typer(keys.app, name="keys")
app.add_typer(challenges.app, name="challenge")
app.add_typer(audit.app, name="audit")


def main() -> None:
    run_app(app, "model-server")
