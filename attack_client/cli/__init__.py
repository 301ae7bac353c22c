"""The `attack-client` command, which parses arguments and prints results.

Each subcommand imports its implementation when it runs, so that `--help` stays fast.
"""

from attack_client.cli import bench, bounds, challenges, check, export, listings, results, run
from zoogate.cli import create_app, run_app

app = create_app("Attack the models of a zoogate gateway, and report how robust they are.")
app.command("models")(listings.list_models)
app.command("attacks")(listings.list_attacks)
app.command("accuracy")(listings.print_accuracy)
app.command()(run.run)
app.command()(bench.bench)
app.command()(check.check)
app.command()(bounds.clever)
app.command()(bounds.certify)
app.command()(results.report)
app.command()(results.compare)
app.command()(export.export)
app.command()(results.reconcile)
app.command("submit")(challenges.submit_examples)
app.command("write-samples", hidden=True)(challenges.write_samples)


def main() -> None:
    run_app(app, "attack-client")
