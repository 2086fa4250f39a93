//go:build libfabric

package fabric

import (
	"path/filepath"
	"reflect"
	"testing"

	"github.com/weft/weft/internal/ccall/mirrortest"
)

var mirrors = map[reflect.Type]mirrortest.Struct{
	reflect.TypeFor[cObject]():       {Name: "fid", Whole: true},
	reflect.TypeFor[cObjectOps]():    {Name: "fi_ops"},
	reflect.TypeFor[cFabric]():       {Name: "fid_fabric"},
	reflect.TypeFor[cFabricOps]():    {Name: "fi_ops_fabric"},
	reflect.TypeFor[cDomain]():       {Name: "fid_domain"},
	reflect.TypeFor[cDomainOps]():    {Name: "fi_ops_domain"},
	reflect.TypeFor[cMROps]():        {Name: "fi_ops_mr"},
	reflect.TypeFor[cMR]():           {Name: "fid_mr"},
	reflect.TypeFor[cMRAttr]():       {Name: "fi_mr_attr"},
	reflect.TypeFor[cDMABuf]():       {Name: "fi_mr_dmabuf", Whole: true},
	reflect.TypeFor[cAV]():           {Name: "fid_av"},
	reflect.TypeFor[cAVOps]():        {Name: "fi_ops_av"},
	reflect.TypeFor[cAVAttr]():       {Name: "fi_av_attr", Whole: true},
	reflect.TypeFor[cCQ]():           {Name: "fid_cq"},
	reflect.TypeFor[cCQOps]():        {Name: "fi_ops_cq"},
	reflect.TypeFor[cCQAttr]():       {Name: "fi_cq_attr", Whole: true},
	reflect.TypeFor[Completion]():    {Name: "fi_cq_msg_entry", Whole: true},
	reflect.TypeFor[cErrorEntry]():   {Name: "fi_cq_err_entry", Whole: true},
	reflect.TypeFor[cEndpoint]():     {Name: "fid_ep"},
	reflect.TypeFor[cEndpointOps]():  {Name: "fi_ops_ep"},
	reflect.TypeFor[cCMOps]():        {Name: "fi_ops_cm"},
	reflect.TypeFor[cMessageOps]():   {Name: "fi_ops_msg"},
	reflect.TypeFor[cRMAOps]():       {Name: "fi_ops_rma"},
	reflect.TypeFor[cContext]():      {Name: "fi_context2", Whole: true},
	reflect.TypeFor[cIOVec]():        {Name: "iovec", Whole: true},
	reflect.TypeFor[cRemoteRange]():  {Name: "fi_rma_iov", Whole: true},
	reflect.TypeFor[cRMAMessage]():   {Name: "fi_msg_rma", Whole: true},
	reflect.TypeFor[cInfo]():         {Name: "fi_info"},
	reflect.TypeFor[cTxAttr]():       {Name: "fi_tx_attr"},
	reflect.TypeFor[cRxAttr]():       {Name: "fi_rx_attr"},
	reflect.TypeFor[cEndpointAttr](): {Name: "fi_ep_attr"},
	reflect.TypeFor[cDomainAttr]():   {Name: "fi_domain_attr"},
	reflect.TypeFor[cFabricAttr]():   {Name: "fi_fabric_attr"},
	reflect.TypeFor[cNIC]():          {Name: "fid_nic"},
	reflect.TypeFor[cBusAttr]():      {Name: "fi_bus_attr"},
	reflect.TypeFor[cLinkAttr]():     {Name: "fi_link_attr"},
}

var constants = map[string]uint64{
	"VERSION(1, 17)": apiVersion, "ADDR_UNSPEC": uint64(anyAddress),
	"MSG": flagMessage, "RMA": flagRMA, "READ": flagRead, "WRITE": flagWrite, "RECV": flagReceive, "SEND": flagSend,
	"REMOTE_READ": flagRemoteRead, "REMOTE_WRITE": flagRemoteWrite,
	"COMPLETION": flagCompletion, "DELIVERY_COMPLETE": flagDeliveryComplete,
	"CONTEXT": modeContext, "CONTEXT2": modeContext2, "ASYNC_IOV": modeAsyncIOV,
	"MR_LOCAL": mrLocal, "MR_VIRT_ADDR": mrVirtualAddress, "MR_ALLOCATED": mrAllocated,
	"MR_PROV_KEY": mrProviderKey, "MR_ENDPOINT": mrEndpoint,
	"EP_RDM": endpointRDM, "THREAD_DOMAIN": threadDomain, "PROGRESS_AUTO": progressAuto, "PROGRESS_MANUAL": progressManual,
	"RM_ENABLED": resourceManagementEnabled, "CQ_FORMAT_MSG": cqFormatMessage, "WAIT_NONE": waitNone, "WAIT_FD": waitFD,
	"GETWAIT": controlGetWait, "ENABLE": controlEnable, "SOCKADDR": formatSockaddr, "SOCKADDR_IN6": formatSockaddrIn6,
	"BUS_PCI": busPCI, "LINK_DOWN": linkDown, "TC_DSCP": trafficClassDSCP,
	"OPT_ENDPOINT": optionEndpoint, "OPT_XPU_TRIGGER": optionXPUTrigger,
	"EAGAIN": uint64(-TryAgain), "EBUSY": uint64(-statusBusy), "ENODATA": uint64(-statusNoData),
	"EAVAIL": uint64(-statusErrorAvailable), "ENOKEY": uint64(-statusKeyInUse),
	"ENOSYS": uint64(-statusNotImplemented), "ENOPROTOOPT": uint64(-statusUnknownOption),
	"VERSION(1, 18)": cudaOptionVersion, "VERSION(1, 20)": dmaBufVersion,
	"HMEM": flagHMEM, "MR_HMEM": mrHMEM, "MR_DMABUF": flagDMABuf, "HMEM_CUDA": interfaceCUDA,
	"OPT_FI_HMEM_P2P": optionPeerToPeer, "HMEM_P2P_REQUIRED": peerToPeerRequired, "OPT_CUDA_API_PERMITTED": optionCUDAPermitted,
	"OPT_EFA_EMULATED_READ * -1": -optionEFAEmulatesRead, "OPT_EFA_EMULATED_WRITE * -1": -optionEFAEmulatesWrite,
}

func TestMirrorsMatchTheHeaders(t *testing.T) {
	laterAPI, err := filepath.Abs("../../testdata/later_api.h")
	if err != nil {
		t.Fatal(err)
	}
	mirrortest.Compare(t, []string{"rdma/fabric.h", "rdma/fi_cm.h", "rdma/fi_rma.h", laterAPI}, mirrors, "FI_", constants)
}
