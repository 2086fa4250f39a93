package bootstrap

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/weft/weft/internal/admission"
	"github.com/weft/weft/internal/pmi"
)

// welcomeFragmentSize leaves room in a PMI line for the encoding and the other fields.
const welcomeFragmentSize = pmi.MaxLine * 2 / 3

// weftRunJob is the ElasticJob of a process that weft run has started. The launcher starts the newcomers too.
type weftRunJob struct {
	*pmiJob
	welcome *admission.Welcome
	// admitMu serializes calls of Admit, since the launcher keeps one welcome for each rank.
	admitMu sync.Mutex
}

func (j *weftRunJob) GetWelcome() *admission.Welcome { return j.welcome }

func (j *weftRunJob) call(ctx context.Context, command string, fields ...string) (pmi.Message, error) {
	return j.client.call(ctx, pmi.AdmissionReply, command, fields...)
}

func (j *weftRunJob) Exchange(ctx context.Context, address []byte) (secret []byte, err error) {
	if !j.isNewcomer {
		return j.pmiJob.Exchange(ctx, address)
	}
	if err := j.put(ctx, formatAddressKey(j.rank), address); err != nil {
		return nil, err
	}
	if j.welcome, err = j.awaitWelcome(ctx); err != nil {
		return nil, err
	}
	return j.get(ctx, 0, secretKey)
}

func (j *weftRunJob) awaitWelcome(parent context.Context) (welcome *admission.Welcome, err error) {
	timeout, err := readStartTimeout()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(parent, timeout)
	defer cancel()
	isBlocked := &j.store.(*pmiStore).inBarrier
	isBlocked.Store(true)
	var encoded []byte
	for position, more := 0, true; more && err == nil; position++ {
		var reply pmi.Message
		if reply, err = j.call(ctx, pmi.GetWelcomeCommand, "position", strconv.Itoa(position)); err == nil {
			more = reply["more"] == "true"
			encoded, err = base64.RawURLEncoding.AppendDecode(encoded, []byte(reply["data"]))
		}
	}
	if err != nil && ctx.Err() != nil && parent.Err() == nil {
		err = fmt.Errorf("%w within %v (%s)", ErrNotAdmitted, timeout, envStartTimeout)
	}
	if err != nil {
		return nil, err
	}
	isBlocked.Store(false)
	if json.Unmarshal(encoded, &welcome) != nil || !welcome.Includes(j.rank) {
		return nil, fmt.Errorf("the launcher passed on the malformed welcome %.100q", encoded)
	}
	return welcome, nil
}

func (j *weftRunJob) LookupAddress(ctx context.Context, rank int) ([]byte, error) {
	if j.isNewcomer {
		return j.get(ctx, rank, formatAddressKey(rank))
	}
	return j.pmiJob.LookupAddress(ctx, rank)
}

// Recruit polls, because a PMI client has one request at a time, and dials need it meanwhile.
func (j *weftRunJob) Recruit(ctx context.Context, request admission.Request) ([]admission.Process, error) {
	timeout, err := readStartTimeout()
	if err != nil {
		return nil, err
	}
	if _, err := j.declareVacancies(ctx, request); err != nil {
		return nil, err
	}
	for start := time.Now(); ; {
		reply, err := j.call(ctx, pmi.RecruitCommand, "team", request.Team, "size", strconv.Itoa(request.Size))
		switch {
		case err != nil:
			return nil, err
		case reply["refusal"] != "":
			refusal, _ := base64.RawURLEncoding.DecodeString(reply["refusal"])
			return nil, errors.New(string(refusal))
		case reply["ready"] == "true":
			return j.fetchProcesses(ctx, request)
		case time.Since(start) > timeout:
			return nil, fmt.Errorf("the processes that weft run started did not all call Join within %v (%s)", timeout, envStartTimeout)
		}
		select {
		case <-time.After(min(time.Millisecond+time.Since(start)/10, maxBackoff)):
		case <-ctx.Done():
		}
	}
}

// declareVacancies returns the rank of each vacancy's process, or "" where it has none.
func (j *weftRunJob) declareVacancies(ctx context.Context, request admission.Request) (ranks []string, err error) {
	for position, v := range request.Vacancies {
		reply, err := j.call(ctx, pmi.VacancyCommand, "team", request.Team,
			"position", strconv.Itoa(position), "index", strconv.Itoa(v.Index), "replaces", strconv.Itoa(v.Replaces))
		if err != nil {
			return nil, err
		}
		ranks = append(ranks, reply["rank"])
	}
	return ranks, nil
}

func (j *weftRunJob) fetchProcesses(ctx context.Context, request admission.Request) ([]admission.Process, error) {
	ranks, err := j.declareVacancies(ctx, request)
	processes := make([]admission.Process, len(ranks))
	for i := 0; i < len(ranks) && err == nil; i++ {
		p := &processes[i]
		if p.JobRank, err = strconv.Atoi(ranks[i]); err == nil {
			p.Address, err = j.get(ctx, p.JobRank, formatAddressKey(p.JobRank))
		}
	}
	return processes, err
}

func (j *weftRunJob) Admit(ctx context.Context, processes []admission.Process, welcome admission.Welcome) error {
	j.admitMu.Lock()
	defer j.admitMu.Unlock()
	encoded, _ := json.Marshal(welcome) // it has only numbers and slices
	for position, fragment := range slices.Collect(slices.Chunk(encoded, welcomeFragmentSize)) {
		data := base64.RawURLEncoding.EncodeToString(fragment)
		if _, err := j.call(ctx, pmi.PutWelcomeCommand, "position", strconv.Itoa(position), "data", data); err != nil {
			return err
		}
	}
	for _, process := range processes {
		if _, err := j.call(ctx, pmi.AdmitCommand, "rank", strconv.Itoa(process.JobRank)); err != nil {
			return err
		}
	}
	return nil
}
