"""The aggregation in which the service reads only sums, and the site keeps its own variate.

Each contribution is offered at once, and then seen through its sum on a thread of its own.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np

from fedscaffold._contract.arrays import zeros_for
from fedscaffold._contract.compression import Compression, slices
from fedscaffold._contract.manifest import Array, Manifest, Tensors
from fedscaffold._contract.records import Totals
from fedscaffold._contract.sums import shapes_of, shapes_to_proto
from fedscaffold._contract.wire import ChunkReader, raw_bytes
from fedscaffold._contract.words import ENROLLMENT, evaluation_sum
from fedscaffold._site.aggregation.held_model import HeldModel, read_int8, unpacked
from fedscaffold._site.aggregation.interface import Aggregation, Enrollment, ReadWeights
from fedscaffold._site.aggregation.masked.exchange import Exchange, Signer
from fedscaffold._site.aggregation.masked.folder import JobFolder, signing_key
from fedscaffold._site.aggregation.masked.pieces import SUMMED_WITH, EnrollmentSums, Pieces, Sums
from fedscaffold._site.aggregation.masked.update import Start, UpdatePieces, UpdateRules
from fedscaffold._site.folders import site_folder
from fedscaffold._transport.connection import Connection
from fedscaffold._transport.lanes import Link
from fedscaffold._transport.streams import fetch_totals, upload
from fedscaffold.errors import JobFailed, JobNotFound, WrongState
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import masking_pb2


class Masked(Aggregation[Start]):
    def __init__(
        self, connection: Connection, link: Link, manifest: Manifest, enrollment: Enrollment
    ) -> None:
        super().__init__(connection, link, manifest)
        request, reply = enrollment.request, enrollment.reply
        name, self._enrolled = request.member, reply
        job = pb.JobRef(name=request.job.name, instance=reply.instance, process=request.job.process)
        site = site_folder(name, enrollment.state_dir)
        self._signer = Signer(connection, job, name, signing_key(site), enrollment.policy)
        self._folder = JobFolder(site, enrollment.owner)
        self._model = HeldModel(manifest)
        self._examples = {request.examples: None}
        """Each number of rows that the site has given, in order."""
        self._has_read_config = False
        self._only_with: Sequence[str] | None = None
        self._totals: masking_pb2.Given | None = None
        self._downloads: dict[str, masking_pb2.Given] = {}
        """The last two, by the names of their evaluations' sums."""
        self._updates: list[Exchange] = []
        self._exchanges: dict[bytes, Exchange] = {}
        self._running: list[Callable[[float], bool]] = []
        self._failures: list[Exception] = []

    def describe(self, request: pb.FetchRoundRequest) -> None:
        request.holdings.model = self._model.digest
        # An offer may yet count while this call waits.
        request.holdings.variates.extend(
            {*(e.key for e in self._updates), *self._folder.variates.copy()}
        )

    def read_download(
        self,
        header: pb.RoundHeader,
        reader: ChunkReader,
        read_weights: ReadWeights,
        compression: Compression | None,
    ) -> tuple[Tensors, Tensors, Start | None]:
        manifest, is_rounded = self._manifest, header.HasField("changes")
        held = self._model.read_trainable(reader, header.changes) if is_rounded else {}
        weights = read_weights(held)
        if self._has_read_config and header.config_json != self._enrolled.config_json:
            raise WrongState(
                "the job's config is not the one that this program read as client.config, and the "
                "site's policy (peers) needs all sites to use the same; start the program again"
            )
        model = _digest(weights[spec.name] for spec in manifest.uploaded)
        self._downloads = dict(list(self._downloads.items())[-1:])
        download = masking_pb2.Given(model=model, config_json=header.config_json)
        self._downloads[evaluation_sum(header.model, header.average)] = download
        if header.task != pb.TASK_TRAIN:
            return weights, {}, None
        while self._updates:
            self._updates.pop().is_dropped = True
        specs, own = manifest.variates if header.corrected else (), header.masked
        if (variate := self._folder.variates.get(own.key)) is None and own.key:
            raise WrongState("the service names a variate that this site did not say it has")
        self._folder.keep_only(own.key)
        c_i, initial = {spec.name: zeros_for(spec) for spec in specs}, b""
        if variate is not None:
            c_i, initial = variate.tensors(specs), bytes.fromhex(variate.initial_digest)
        elif own.sends_initial:
            c_i = reader.read(specs)
            initial = _digest(c_i.values())
        c = {spec.name: np.empty(spec.shape, spec.dtype) for spec in specs}
        for spec in specs if is_rounded else ():
            for part in slices(spec.size):
                c[spec.name].reshape(-1)[part] = unpacked(
                    "int8", read_int8(reader, part), spec, part
                )
        c = c if is_rounded else reader.read(specs)
        correction = {spec.name: zeros_for(spec) for spec in manifest.trainable}
        correction |= {s.name: np.array(c[s.name] - c_i[s.name], s.dtype) for s in specs}
        given = masking_pb2.Given(
            sum=f"round {header.ticket.round} {header.ticket.attempt}",
            config_json=header.config_json,
            model=model,
            total_rounds=header.total_rounds,
            server_variate=_digest(c.values()),
            initial_variates=initial,
        )
        x = held | {s.name: weights[s.name].copy() for s in manifest.uploaded if s.name not in held}
        return (
            weights,
            correction,
            Start(given, x, c, c_i, variate, is_rounded or bool(compression)),
        )

    def note_totals(self, totals: Totals) -> None:
        self._totals = masking_pb2.Given(
            totals_sums=shapes_to_proto(shapes_of(totals.sums)),
            totals_members=totals.members,
            totals_examples=totals.examples,
            totals=_digest(totals.sums.values()),
        )

    def note_config_read(self) -> None:
        self._has_read_config = self._signer.policy.peers is not None

    def keep_to(self, members: Sequence[str]) -> None:
        self._only_with = self._folder.recall(SUMMED_WITH) or members

    def send_update(
        self, header: pb.UpdateHeader, arrays: Sequence[Array], start: Start | None, lanes: int
    ) -> int:
        assert start is not None, "only the Flower bridge fetches a header alone"
        self._examples[header.examples] = None
        examples = None if self._signer.policy.peers is None else list(self._examples)
        rules = UpdateRules(self._only_with, examples)
        pieces = UpdatePieces(self._manifest, header, arrays, start, rules, self._folder)
        header.norms.CopyFrom(pieces.norms)

        def offer(offer: masking_pb2.Offer) -> int:
            header.offer.CopyFrom(offer)
            return self._connection.call(lambda: self._upload(header, (), 0)).status

        send = partial(self._link.submit, offered_lanes=lanes)
        return self._offer(pieces, start.given, offer, send)

    def send_sums(self, header: pb.SumsHeader, sums: Tensors) -> int:
        self._examples[header.examples] = None
        given = masking_pb2.Given(
            sum=ENROLLMENT, sums=header.sums, config_json=self._enrolled.config_json
        )

        def offer(offer: masking_pb2.Offer) -> int:
            header.offer.CopyFrom(offer)
            return self._submit_sums(header, ())

        return self._offer(EnrollmentSums(sums, self._folder), given, offer, self._upload)

    def send_evaluation(self, request: pb.SubmitEvaluationRequest, sums: Tensors) -> int:
        if not sums:
            return self._submit_evaluation(request)
        name = evaluation_sum(request.model, request.average)
        specs = shapes_to_proto(shapes_of(sums))
        given = masking_pb2.Given(sum=name, sums=specs)
        given.MergeFrom(self._downloads.get(name, masking_pb2.Given()))
        for spec in specs:
            request.sums.add(spec=spec)

        def offer(offer: masking_pb2.Offer) -> int:
            request.offer.CopyFrom(offer)
            return self._submit_evaluation(request)

        return self._offer(Sums(sums), given, offer, self._upload)

    @contextmanager
    def raising_failures(self) -> Iterator[None]:
        self._raise_failure()
        try:
            yield
        except JobNotFound:
            self._folder.delete()
            raise
        except (JobFailed, WrongState):  # which a refusal of this site's may have caused
            self._join(1)
            self._raise_failure()
            raise
        self._raise_failure()

    def wait(self, seconds: float) -> bool:
        has_offered = bool(self._running)
        self._signer.is_awaited.set()
        try:
            is_over = self._join(seconds)
        finally:
            self._signer.is_awaited.clear()
        self._raise_failure()
        if not is_over:
            raise TimeoutError(f"the other sites of job {self._signer.job.name!r} are not ready")
        self._running = []
        return has_offered

    def forget(self) -> None:
        self._folder.delete()

    def close(self) -> None:
        for exchange in list(self._exchanges.values()):
            exchange.withdraw("its Client was closed before the sum was made")
        self._model.clear()

    def _offer(
        self,
        pieces: Pieces,
        given: masking_pb2.Given,
        offer: Callable[[masking_pb2.Offer], int],
        send: Callable[[pb.UpdateHeader, Iterator[Array], int], object],
    ) -> int:
        digest = self._digest_of_all(given)

        def offered() -> tuple[Exchange, int]:
            exchange = Exchange(self._signer, pieces, digest, send)
            status = offer(exchange.offer)
            self._exchanges[exchange.key] = exchange
            return exchange, status

        def follow(exchange: Exchange) -> None:
            try:
                while exchange.follow():
                    del self._exchanges[exchange.key]
                    exchange, _ = offered()
            except Exception as error:
                self._failures.append(error)
            finally:
                self._exchanges.pop(exchange.key, None)

        # Even a duplicate is followed, since it may be this very offer, sent twice.
        first, status = offered()
        if isinstance(pieces, UpdatePieces):
            self._updates.append(first)
        self._running = [has_ended for has_ended in self._running if not has_ended(0)]
        self._running.append(self._connection.in_background(partial(follow, first)))
        return status

    def _digest_of_all(self, given: masking_pb2.Given) -> bytes:
        """Adds what the site was given for the whole job to what it was given for one sum."""
        manifest, signer = self._manifest, self._signer
        whole = masking_pb2.Given(
            instance=signer.job.instance,
            tensors=[spec.to_proto() for spec in manifest.tensors],
            uncorrected=sorted(manifest.uncorrected),
            local=manifest.local,
            tied=chain.from_iterable(sorted(manifest.tied.items())),
            settings=chain.from_iterable(sorted(manifest.settings.items())),
        )
        whole.MergeFrom(given)
        if self._enrolled.sums and given.sum != ENROLLMENT:
            if self._totals is None:
                self.note_totals(fetch_totals(self._connection, signer.job, signer.name, None))
            whole.MergeFrom(self._totals or masking_pb2.Given())
        return hashlib.sha256(whole.SerializeToString()).digest()

    def _upload(
        self, header: pb.UpdateHeader, payload: Iterable[Array], nbytes: int
    ) -> pb.SubmitUpdateResponse:
        """One attempt without lanes, which are for an update's words."""
        messages = upload(pb.SubmitUpdateRequest, header, payload)
        return self._connection.aggregation.SubmitUpdate(messages)

    def _join(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        return all(has_ended(deadline - time.monotonic()) for has_ended in self._running)

    def _raise_failure(self) -> None:
        if self._failures:
            raise self._failures.pop(0)


def _digest(arrays: Iterable[Array]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(raw_bytes(array))
    return digest.digest()
