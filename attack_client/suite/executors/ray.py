"""Runs groups of cells on a Ray cluster whose nodes share the output directory and the data."""

import logging
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from attack_client.jobs.progress import Progress
from attack_client.remote.backends.schemes import is_external_endpoint
from attack_client.remote.tokens import read_token_variable
from attack_client.suite.expansion import JobSpec
from attack_client.suite.job_factory import JobFactory, WorkerConfig
from attack_client.suite.model_resolver import ModelAddress
from attack_client.suite.runner import run_group_in_worker
from zoogate.endpoints import is_local_endpoint, validate_endpoint
from zoogate.errors import BadKey, InvalidInput, Unavailable, ZoogateError

_CONNECT_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class RayExecutor:
    ray: ModuleType  # The optional dependency, after `ray.init`.

    def run_groups(self, config: WorkerConfig, groups: Sequence[list[JobSpec]]) -> Iterator[tuple[int, list[Progress]]]:
        """Run each group as a Ray task, and yield its index and its jobs' progress, in completion order.

        Tokens are sent only to a single-node cluster. On exit, the unfinished tasks are cancelled. A task's failure is
        raised as ZoogateError.
        """
        ray = self.ray
        node_addresses = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
        environment = {}
        resources = {}
        if len(node_addresses) == 1:
            environment = {name: value for name, value in os.environ.items() if name.startswith("ZOOGATE_TLS_")}
            # Pinning the tasks to this node keeps the tokens from a node that joins later.
            resources = {f"node:{node_addresses.pop()}": 0.001}
        else:
            addresses = {name: _remove_token(address) for name, address in config.addresses.items()}
            config = replace(config, addresses=addresses)
        task = ray.remote(num_cpus=1, resources=resources)(_run_group)
        pending_tasks = {
            task.remote(config, group, Path.cwd(), environment): index for index, group in enumerate(groups)
        }
        try:
            while pending_tasks:
                (finished_task,), _ = ray.wait(list(pending_tasks))
                result = ray.get(finished_task)
                if isinstance(result, ZoogateError):
                    raise result
                yield pending_tasks.pop(finished_task), result
        except ray.exceptions.RayError as error:
            last_line = str(error).strip().rpartition("\n")[2]
            raise ZoogateError(
                f"a Ray worker failed: {last_line}",
                code="worker_failed",
                hint="Check that every node has this version of zoogate, then run the same command to resume.",
            ) from None
        finally:
            for pending_task in pending_tasks:  # Finished images are already saved.
                ray.cancel(pending_task, force=True)


@contextmanager
def connect_to_ray(address: str) -> Iterator[RayExecutor]:
    """Yield an executor for the cluster at `address`, which is HOST:PORT or "auto".

    Raise InvalidInput if Ray is not installed, and Unavailable if the cluster cannot be reached.
    """
    try:
        import ray
    except ImportError:
        raise InvalidInput(
            "--ray requires the package ray, which is not installed.",
            code="missing_dependency",
            parameter="--ray",
            hint="Install zoogate with the extra `ray`.",
        ) from None
    try:
        if address != "auto":  # Ray retries an unreachable address for minutes.
            host, _, port = validate_endpoint(address).rpartition(":")
            socket.create_connection((host.strip("[]"), int(port or 0)), _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        first_line = str(error).partition("\n")[0]
        raise Unavailable(
            f"cannot connect to a Ray cluster at {address} ({first_line}).",
            code="ray_unavailable",
            parameter="--ray",
            value=address,
            hint="Run this command on a node of the cluster, with the address that `ray start --head` printed.",
        ) from None
    try:
        yield RayExecutor(ray)
    finally:
        ray.shutdown()


def _remove_token(address: ModelAddress) -> ModelAddress:
    """Return `address` without its token: Ray's traffic is not encrypted, so each node reads its own variable.

    Raise InvalidInput for a gateway on a local address, which other nodes cannot reach.
    """
    if not is_external_endpoint(address.endpoint) and is_local_endpoint(address.endpoint):
        raise InvalidInput(
            f"the other nodes of the Ray cluster cannot reach {address.endpoint}.",
            code="endpoint_unreachable_from_cluster",
            value=address.endpoint,
            hint="Serve the models on a network address, with TLS.",
        )
    return replace(address, token="")


def _restore_token(address: ModelAddress) -> ModelAddress:
    """Return `address` with the token from this node's environment, unless it has one.

    Raise BadKey if a gateway's address is left without one.
    """
    token = address.token or read_token_variable(address.token_variable or "")
    if not token and not is_external_endpoint(address.endpoint):
        raise BadKey(
            f"the Ray node {socket.gethostname()} has no token.",
            code="missing_token",
            hint=f"Set {address.token_variable} on that node before `ray start`.",
        )
    return replace(address, token=token)


def _run_group(
    config: WorkerConfig, specs: list[JobSpec], working_directory: Path, environment: dict[str, str]
) -> list[Progress] | ZoogateError:
    """Run the jobs of `specs` in `working_directory` as a Ray task, and return the progress of each.

    `environment` is added to the process's variables. A ZoogateError is returned, because Ray would wrap a raised one.
    """
    try:
        for path in (
            working_directory / config.output_directory,
            working_directory / config.data_path,
            working_directory,
        ):
            if not path.exists():
                raise InvalidInput(
                    f"{path} does not exist on the Ray node {socket.gethostname()}.",
                    code="path_not_shared",
                    value=str(path),
                    hint="Mount the working directory, --out and the data at the same paths on every node.",
                )
        os.chdir(working_directory)
        os.environ.update(environment)
        os.environ.setdefault("ZOOGATE_MAX_WORKERS", "0")  # Ray gives each task one core.
        addresses = {name: _restore_token(address) for name, address in config.addresses.items()}
        with ExitStack() as stack:
            return run_group_in_worker(JobFactory(replace(config, addresses=addresses), stack), specs)
    except ZoogateError as error:
        return error
